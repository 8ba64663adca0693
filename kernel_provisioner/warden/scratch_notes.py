"""Notices results and packages in scratch space, which a person would not expect to lose. No I/O."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..images.host import LAYER
from ..policy import Policy, remedy
from ..policy.mounts import Mount, shortened, with_entry
from ..policy.project import GUEST_HOME
from ..policy.remedies import is_grantable
from ..policy.settings import PERSISTABLE

_HOME = f"{GUEST_HOME}/"
_TEMPORARY = ("/tmp/", "/var/tmp/")
# In a temporary folder, only files with these endings count, and only under a name that a person chose.
_RESULTS = re.compile(
    r"\.(csv|tsv|parquet|feather|xlsx|jsonl?|pkl|pickle|joblib|np[yz]|h5|hdf5|nc|pth?|ckpt|safetensors|onnx"
    r"|keras|db|sqlite|duckdb|png|jpg|svg|pdf|html|ipynb|mp4)",
    re.IGNORECASE,
)
_INSTALLED = re.compile(rf"{LAYER}/lib(64)?/[^/]+/site-packages/[^/]+\.dist-info(/|$)")
_GENERATED = (".", "tmp", "pip-", "pytest-", "ipykernel_", "joblib_", "torchinductor_", "dask-", "ray")
# Libraries download into these folders of home, and do so again when the files are gone.
_CACHES = frozenset({"nltk_data", "scikit_learn_data", "seaborn-data", "tensorflow_datasets", "gensim-data"})
# Each rename looks at every new file that is remembered, so these two bound the warden's work for one record.
_MAX_FILES, _MAX_PATH = 32, 1024
_MAX_PLACES = 20  # Folders that get a note in one sandbox.


def _place(path: str) -> str | None:
    """The folder for which ``path`` would get a note, or None if it does not look like a result."""
    if path.startswith(_HOME):
        first, slash, _ = path.removeprefix(_HOME).partition("/")
        if first.startswith(".") or first in _CACHES:
            return None
        return _HOME + first if slash else _HOME
    for folder in _TEMPORARY:
        if path.startswith(folder) and _RESULTS.fullmatch(os.path.splitext(path)[1]):
            return None if path.removeprefix(folder).startswith(_GENERATED) else folder
    return None


class ScratchNotes:
    """Each temporary folder, the home folder and each folder directly in it gets at most one note."""

    def __init__(self, policy: Policy, project: str | None, home: Path) -> None:
        self._policy, self._project, self._home = policy, project, home
        self._lasting = {*policy.persist} if project else set()
        self._installed = self._told_of_packages = False
        self._new: dict[str, None] = {}
        self._noted: set[str] = set()

    def observe(self, fields: Mapping[str, Any]) -> None:
        """Take the fields of a ``file`` record, which in a microVM come from the guest."""
        op, path, to = fields.get("op"), fields.get("path"), fields.get("to")
        if fields.get("area") != "scratch" or fields.get("verdict") != "allowed" or not isinstance(path, str):
            return
        if not path.startswith(f"{LAYER}/.stubs/"):  # These stand for the host's packages while uv runs.
            self._installed |= bool(_INSTALLED.match(to if isinstance(to, str) else path))
        if op in ("delete", "rename"):
            self._new.pop(path, None)
        if op == "rename" and isinstance(to, str):
            for inside in [each for each in self._new if each.startswith(f"{path}/")]:
                del self._new[inside]
                self._add(to + inside.removeprefix(path))
        if op in ("rename", "link") and isinstance(to, str):
            self._add(to)
        elif op == "create":
            self._add(path)

    def _add(self, path: str) -> None:
        if len(self._new) < _MAX_FILES and len(self._noted) < _MAX_PLACES and len(path) <= _MAX_PATH:
            place = _place(path)
            if (
                place
                and place not in self._noted
                and not ("home" in self._lasting and place.startswith(_HOME))
            ):
                self._new[path] = None

    def note(self) -> str | None:
        """The note for the files that have appeared since the last call and are still there, if any."""
        return " ".join(filter(None, (self._for_results(), self._for_packages()))) or None

    def _for_results(self) -> str | None:
        new, self._new = list(self._new), {}
        if not new:
            return None
        self._noted.update(filter(None, map(_place, new)))
        what = f"{new[0]!r} is" if len(new) == 1 else f"{new[0]!r} and other new files are"
        keep = (
            f"save or copy it to the project, {self._project}" if self._project else "read it out before then"
        )
        text = (
            f"{what} in scratch space, which is deleted when the kernel shuts down. To keep a file, {keep}."
        )
        folder = (_place(new[0]) or "").removeprefix(_HOME)
        if new[0].startswith(_HOME) and folder and folder.isprintable():
            mount = Mount(str(self._home / folder), writable=True)
            if is_grantable("mounts", [str(mount)]):
                value = with_entry(self._policy.mounts, mount, self._home)
                purpose = f"To save in your own {shortened(mount.path, self._home)!r} from now on"
                text += " " + remedy("mounts", value, purpose=purpose, granted=[str(mount)])
        return text

    def _for_packages(self) -> str | None:
        wanted = [each for each in PERSISTABLE if each == "packages" or each in self._policy.persist]
        if not self._installed or self._told_of_packages or "packages" in self._lasting:
            return None
        self._told_of_packages = True
        text = "Packages that you install here are deleted when the kernel shuts down."
        if self._project and is_grantable("persist", wanted):
            text += f" {remedy('persist', wanted, purpose='To keep them')} Install them once more after that."
        return text
