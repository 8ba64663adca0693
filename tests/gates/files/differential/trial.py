"""Runs one sequence in a sandbox and on a plain folder, and compares them."""

import os
import stat
import time
from typing import NamedTuple

from kernel_provisioner.gates.files import watch

from .program import Program, picture
from .sequences import STEPS

# Where a step has two faults at once, gVisor may name the other one: the step, its error, and Linux's.
OTHER_ERRORS = [
    ("rename", "EISDIR", "ENOTEMPTY"),
    *(("rename", ours, "EACCES") for ours in ("EINVAL", "ENOENT", "ENOTDIR")),
    *(("rename", "EACCES", other) for other in ("ENOENT", "ENOTDIR", "ENOTEMPTY")),
    *((step, "EACCES", "ENOENT") for step in ("unlink", "rmdir")),
    ("link", "EPERM", "EEXIST"),
    *((step, "EACCES", "EISDIR") for step in ("open", "append", "save", "truncate")),  # A read-only folder.
    ("ftruncate", "EINVAL", "EBADF"),
    ("map_read", "ENODEV", "EINVAL"),
    ("map_write", "ENODEV", "EINVAL"),
]
READING = {
    "load",
    "readlink",
    "stat",
    "lstat",
    "access",
    "listdir",
    "read",
    "pread",
    "seek",
    "fstat",
    "is_at",
}
_UNWATCHED = {"link", "map_write"}  # docs/sharing.md gives the host's steps of these kinds a second to show.
_REFUSED = object()


class Difference(AssertionError):
    """``kind`` is what must stay the same while a failing sequence is cut down."""

    def __init__(self, kind, text):
        super().__init__(f"{kind}: {text}")
        self.kind = kind


class Change(NamedTuple):
    side: str
    paths: set  # Each path whose file was touched in any way.
    edited: set  # Those whose mode or contents changed.
    cell: int  # The cell that was running, or had run last.
    in_cell: bool


def _uses_slot(name):
    """Whether a step works on a descriptor that is open before and after it."""
    return name in STEPS and STEPS[name][1].startswith("slot") and name not in ("open", "close")


def same_pictures(kind, found, expected):
    paths = sorted(path for path in {*found, *expected} if found.get(path) != expected.get(path))
    if paths:
        lines = [f"\n  {path}: {found.get(path)}, not {expected.get(path)}" for path in paths]
        raise Difference(kind, "".join(lines))


class Trial:
    """``folder`` is the sandbox's. In the project, the host works in it too."""

    def __init__(self, sandboxed, plain, folder, plain_folder, in_project):
        self.sandboxed, self.plain = sandboxed, plain
        self.folder, self.plain_folder, self.in_project = str(folder), str(plain_folder), in_project
        self.hosts = Program(), Program()
        self.starts = {}  # The picture before each cell.
        self.changes = []
        self._last = {}
        self._host_has_renamed = False
        self._pending = []  # Steps that the sandbox has yet to take, and their expected outcomes.
        self._refused = []  # The steps that the running cell may not take, and their outcomes.

    def run(self, items):
        try:
            self._prepare()
            for item in items:
                getattr(self, f"_{item[0]}")(*item[1:])
            self._guest("picture")
        finally:
            for host in self.hosts:
                host.leave()
            self._guest("leave")
            self._cell()
        if self.in_project:
            self.check_contents()

    def check_contents(self):
        same_pictures("contents", picture(self.folder), picture(self.plain_folder))

    def _prepare(self):
        for host, folder in zip(self.hosts, (self.folder, self.plain_folder), strict=True):
            if self.in_project or folder == self.plain_folder:
                host.enter(folder)
                host.furnish()
        self._ask_plain("enter", self.plain_folder)
        self._last = self._stamps()
        self._begin_cell()
        self._pending += [(("enter", self.folder), None), *[(("furnish",), None)] * (not self.in_project)]

    def _ask_plain(self, *step):
        self.plain.send([step])
        return self.plain.outcomes()[0]

    def _begin_cell(self):
        if not self.sandboxed.running:
            self.sandboxed.begin_cell()
            self.starts[self.sandboxed.cells] = picture(self.plain_folder)

    def _guest(self, *step):
        self._begin_cell()
        if self._is_known_to_differ(*step):
            return
        self._pending.append((step, _REFUSED if self._is_refused(*step) else self._ask_plain(*step)))
        if step[0] not in READING:
            self._note("guest")

    def _catch_up(self):
        """Have the sandbox take the steps that the plain process has taken."""
        pending, self._pending = self._pending, []
        if pending:
            self.sandboxed.send([step for step, _ in pending])
            for (step, expected), found in zip(pending, self.sandboxed.outcomes(), strict=True):
                if expected is _REFUSED:
                    self._refused.append((step, found))
                else:
                    self._compare(step, found, expected)

    def _host(self, *step):
        self._catch_up()
        found, expected = (host.take(*step) for host in self.hosts)
        self._compare(step, found, expected)
        self._host_has_renamed |= step[0] == "rename" and found is None
        if step[0] not in READING:
            if (step[0] in _UNWATCHED and found is None) or self._is_nameless_edit(*step):
                time.sleep(watch.SECONDS + 0.02)
            self._note("host")
        if step[0] == "link":  # docs/project.md says that the file may be read-only until the cell ends.
            self._cell()

    def _race(self, guests, hosts):
        self._begin_cell()
        self._catch_up()
        totals = []
        for guest, host in zip((self.sandboxed, self.plain), self.hosts, strict=True):
            guest.send([guests])
            outcomes = [host.take(*hosts), *guest.outcomes()]
            totals.append(sum(outcomes) if all(isinstance(each, int) for each in outcomes) else outcomes)
        self._compare((guests[0], hosts[0]), *totals)
        self._note("guest", "host")

    def _cell(self):
        if not self.sandboxed.running:
            return
        try:
            self._catch_up()
        finally:
            result = self.sandboxed.end_cell()
        refused, self._refused = self._refused, []
        if not result.error and (silent := [step for step, found in refused if found is None]):
            raise Difference("refusal", f"{silent[0]} is not allowed, but neither it nor its cell failed")
        if result.error and not refused:
            raise Difference("cell", f"{result.error}: {result.reply['evalue']}\n{result.stderr}")

    def _compare(self, step, found, expected):
        if step[0] == "picture" and isinstance(found, dict) and isinstance(expected, dict):
            same_pictures("picture", found, expected)
        if found != expected and (step[0], found, expected) not in OTHER_ERRORS:
            raise Difference(step[0], f"{step} gave {found!r}, and {expected!r} on the plain folder")

    def _is_nameless_edit(self, name, *arguments):
        """Whether the host edits through a removed hard link. docs/sharing.md allows that a second."""
        return _uses_slot(name) and self.hosts[1].take("outlives_its_name", arguments[0]) is True

    def _is_known_to_differ(self, name, *arguments):
        """Whether this step can meet a difference that docs/project.md lists. Neither side takes it."""
        if name == "rename" and self._ask_plain("is_same", *arguments) is True:
            folders = [self._ask_plain("access", os.path.dirname(path)) for path in arguments]
            return not all(is_writable for _, _, is_writable, _ in folders)
        if self.in_project and _uses_slot(name):
            traits = self._ask_plain("traits", arguments[0])
            if "folder" in traits:
                return "removed" in traits or self._host_has_renamed
            return name == "fchmod" and "removed" in traits and "read-only" in traits
        if name == "open" and {"NOFOLLOW", "DIRECTORY"} <= set(arguments[2].split("|")):
            return os.path.islink(f"{self.plain_folder}/{arguments[1]}")
        return False

    def _is_refused(self, name, *arguments):
        """Whether docs/project.md says that the sandbox may not take this step."""
        if name in ("chmod", "fchmod"):
            mode = int(arguments[1], 8)
            status = self._ask_plain("stat" if name == "chmod" else "fstat", arguments[0])
            if isinstance(status, str):
                return False
            closes = self.in_project and status[0][0] == "d" and mode & 0o500 != 0o500
            return bool(mode & stat.S_ISUID or closes)
        return name == "link" and self.in_project and os.path.islink(f"{self.plain_folder}/{arguments[0]}")

    def _stamps(self):
        found = picture(self.plain_folder)
        for path, entry in found.items():
            if len(entry) > 1:
                status = os.lstat(f"{self.plain_folder}/{path}")
                found[path] = [*entry[:3], status.st_ino, status.st_ctime_ns]
        return found

    def _note(self, *sides):
        before, self._last = self._last, self._stamps()
        paths = {path for path in {*before, *self._last} if before.get(path) != self._last.get(path)}
        edited = {path for path in paths if before.get(path, [])[:2] != self._last.get(path, [])[:2]}
        for side in sides:
            self.changes.append(
                Change(side, paths, edited, self.sandboxed.cells, bool(self.sandboxed.running))
            )
