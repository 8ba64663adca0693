"""The user's own settings, data and programs, as snapshots/user.toml lists them.

They are looked up for each claim, with the user's rights, and so are never in a snapshot. Programs find them
by variables: nothing is put in the sandbox's home folder, which may outlast the kernel.
"""

import glob
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from html import escape
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..policy import check_ceiling, places, refusal
from ..protocol.agent import GuestTools
from ..protocol.gates import Share
from ..protocol.launch import Claim
from ..system.paths import shipped
from . import etc
from .credentials import screened
from .host import TOOLS, Image, outermost, within

_PROGRAMS = f"{TOOLS}/programs"
_MAX_SETTINGS = 192 << 10  # Bytes of all copied files. They travel in one message to the agent.
_MAX_FILE = 1 << 20  # Before its comments are taken out.
_DEFAULTS = {"XDG_CONFIG_HOME": "~/.config", "XDG_DATA_HOME": "~/.local/share"}
_COMMENT_OR_BLANK = re.compile(rb"(?m)^[ \t]*(?:#.*)?\r?\n")


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    places: list[str]
    names: list[str]
    target: str
    variable: str = ""
    value: str = "{}"


class _Data(msgspec.Struct, forbid_unknown_fields=True):
    places: list[str]
    marker: str = ""
    called: str = ""
    parts: list[str] = []
    single: bool = False
    variable: str = ""
    value: str = "{}"
    path: str = ""


class _Recipe(msgspec.Struct, forbid_unknown_fields=True):
    programs: list[str]
    program_places: list[str]
    settings: dict[str, _Settings]
    data: dict[str, _Data]


@cache
def recipe() -> _Recipe:
    return msgspec.convert(tomllib.loads((shipped("snapshots") / "user.toml").read_text()), _Recipe)


class UserFiles:
    """What one claim gets. ``shared`` are the folders that it has anyway, and ``path`` is its PATH so far."""

    def __init__(self, image: Image, claim: Claim, home: Path, state: Path, shared: Iterable[str], path: str):
        self.shares: list[Share] = []
        self.sources: list[str] = []  # All that enters, for the audit log.
        self.notes: list[str] = []
        self.tools = GuestTools()
        self._image, self._claim, self._home, self._state = image, claim, places.real(home), state
        self._environ: Mapping[str, str] = claim.environ
        self._present = [*image.system, *image.environment, *shared]
        self._room = _MAX_SETTINGS
        self._further_path: list[str] = []
        if image.root or claim.policy.profile == "hostile":
            return
        for settings in recipe().settings.values():
            self._copy(settings)
        found = {name: self._share(data) for name, data in recipe().data.items()}
        self._configure_fonts(found["fonts"])
        for folder in found["pandoc"]:
            self.tools.arguments["pandoc"] = [f"--data-dir={folder}"]
        self._share_programs()
        self._extend_path(path.split(":"))

    def _expand(self, place: str) -> Iterator[str]:
        """The folders that a place of the recipe stands for. A variable may list several."""
        start, slash, rest = place.partition("/")
        if start.startswith("$"):
            start = self._environ.get(start[1:]) or _DEFAULTS.get(start[1:], "")
        for each in start.split(":"):
            folder = f"{self._home}{each[1:]}" if f"{each}/".startswith("~/") else each
            if folder.startswith("/") and folder.isprintable() and os.path.isdir(folder + slash + rest):
                yield os.path.normpath(folder + slash + rest)

    def _copy(self, settings: _Settings) -> None:
        folder = next((each for place in settings.places for each in self._expand(place)), None)
        target = os.path.join(TOOLS, settings.target)
        for name in (
            each for pattern in settings.names if folder for each in etc.matches(f"/{pattern}", folder)
        ):
            if name.isprintable() and (text := self._read(f"{folder}{name}")) is not None:
                self.tools.files[target + name] = text
                self.sources.append(f"{folder}{name}")
                if settings.variable:
                    self.tools.env[settings.variable] = settings.value.format(target)

    def _read(self, path: str) -> str | None:
        """A link is followed only to a file of the same kind, as a manager of dotfiles makes them."""
        name = os.path.basename(path)
        try:
            with ExitStack() as stack:
                stack.callback(os.close, place := os.open(path, os.O_PATH))
                opened = f"/proc/self/fd/{place}"  # So that the file cannot be swapped meanwhile.
                kind = os.path.splitext(name)[1] or name
                if not os.readlink(opened).endswith(kind) or not os.path.isfile(opened):
                    return None
                with open(opened, "rb") as file:
                    data = screened(path, file.read(_MAX_FILE))
        except OSError:
            return None
        if data is None:
            return None
        data = _COMMENT_OR_BLANK.sub(b"", data)
        if (size := len(data) + len(path)) > self._room:
            self.notes.append(
                f"{path} is not in the sandbox, which takes {_MAX_SETTINGS >> 10} KiB of such settings. "
                "Put a copy in the project."
            )
            return None
        self._room -= size
        return data.decode(errors="replace")

    def _share(self, data: _Data) -> list[str]:
        """Returns the real paths of the places that the guest now has."""
        found: list[str] = []
        for pattern in data.places:
            for place in self._expand(pattern):
                real = os.path.realpath(place)
                if real in found or (found and data.single):
                    continue
                if data.marker and not next(glob.iglob(f"{glob.escape(real)}/{data.marker}"), None):
                    continue
                if data.called not in os.path.basename(real).lower() and not within(real, self._present):
                    self.notes.append(
                        f"{real} is not in the sandbox, as it may hold more than a tool's data. Move that "
                        f"data to a folder called {data.called} and point {data.variable} at it."
                    )
                    continue
                # A folder that is only called by the right name could be any, and so must be an ordinary one.
                is_known = bool(data.marker or data.parts) or self._is_really(place, real)
                parts = [real + part for each in data.parts for part in etc.matches(f"/{each}", real)]
                if [each for each in (parts if data.parts else [real]) if self._add(each, is_known)]:
                    found.append(real)
        if found and data.variable:
            self.tools.env[data.variable] = data.value.format(":".join(found))
        if data.path:
            self._further_path += [
                each + part for each in found for part in etc.matches(f"/{data.path}", each)
            ]
        return found

    @staticmethod
    def _is_really(place: str, real: str) -> bool:
        return os.path.basename(place).lstrip(".") == os.path.basename(real).lstrip(".")

    def _add(self, folder: str, is_known: bool) -> bool:
        """Whether the guest has ``folder`` afterwards."""
        if within(folder, self._present):
            return True
        if os.path.realpath(folder) != folder or not os.path.isdir(folder) or not self._may_share(folder):
            return False
        if not is_known and refusal(Path(folder), home=self._home, state=self._state, environ=self._environ):
            return False
        self.shares.append(Share(folder, folder, "mount", False))
        self.sources.append(folder)
        self._present.append(folder)
        return True

    def _may_share(self, path: str) -> bool:
        if not path.isprintable() or not os.access(path, os.R_OK | os.X_OK):
            return False
        try:
            check_ceiling(self._claim.ceilings, "mounts", [path])
            places.check_unseen([path], self._state, self._environ)
        except SandboxError:
            return False
        # A share above the project or the image would cover it with a second view, under other rules.
        return not any(within(each, [path]) for each in outermost(self._present))

    def _configure_fonts(self, folders: list[str]) -> None:
        own = f"{TOOLS}/fontconfig"
        if not folders and not any(within(name, [own]) for name in self.tools.files):
            return
        # fontconfig looks for a relative name in its own folder, which differs between a system and conda.
        included = ("fonts.conf", f"{own}/conf.d", f"{own}/fonts.conf")
        lines = [f'<include ignore_missing="yes">{each}</include>' for each in included]
        lines += [f"<dir>{escape(each)}</dir>" for each in folders]
        self.tools.files[f"{TOOLS}/fontconfig.xml"] = "\n".join(["<fontconfig>", *lines, "</fontconfig>\n"])
        self.tools.files[f"{TOOLS}/font-folders"] = "\n".join(folders)
        self.tools.env["FONTCONFIG_FILE"] = f"{TOOLS}/fontconfig.xml"

    def _share_programs(self) -> None:
        folders = [each for place in ("$PATH", *recipe().program_places) for each in self._expand(place)]
        for name in recipe().programs:
            # A version manager's shim is a script, or a link to a program of another name.
            found = map(os.path.realpath, filter(_is_compiled, (f"{folder}/{name}" for folder in folders)))
            real = next((each for each in found if os.path.basename(each) == name), None)
            if real and not within(real, self._present) and self._may_share(real):
                self.shares.append(Share(real, f"{_PROGRAMS}/{name}", "mount", False))
                self.sources.append(real)

    def _extend_path(self, path: list[str]) -> None:
        """Add the folders of Jupyter's PATH that the guest has, on their side of the system's folders."""
        visible = [*self._image.system, *(share.target for share in self.shares)]
        system = {os.path.realpath(each) for each in path}
        before = [_PROGRAMS] if any(within(each, [_PROGRAMS]) for each in visible) else []
        after: list[str] = []
        side = before
        for folder in map(os.path.realpath, self._expand("$PATH")):
            if folder == "/usr/bin":
                side = after
            elif folder not in system and within(folder, visible):
                side.append(folder)
        if (before or after or self._further_path) and "/usr/local/bin" in path:
            place = path.index("/usr/local/bin")
            whole = [*path[:place], *before, *path[place:], *after, *self._further_path]
            self.tools.env["PATH"] = ":".join(dict.fromkeys(whole))


def _is_compiled(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(4) == b"\x7fELF"
    return False
