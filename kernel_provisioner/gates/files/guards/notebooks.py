"""Marks each notebook before the guest changes it, and refuses the links that would get round the mark."""

from ....errors import SandboxError
from ....notebook_marks import Marks, is_notebook
from ....system.symlinks import join
from .base import Refusal

_RULE = "notebooks"


class Notebooks:
    def __init__(self, root: str, marks: Marks | None) -> None:
        self._root = root
        self._marks = marks

    def mark(self, path: str) -> None:
        """Call this when a change to the file at ``path`` is allowed, and before it is made."""
        if self._marks and is_notebook(path):
            try:
                self._marks.add(join(self._root, path))
            except (SandboxError, OSError) as error:
                raise Refusal(_RULE, f"cannot be marked as written by a sandbox: {error}") from None


def check_hard_link(*paths: str) -> None:
    """A write through another name would change a notebook without renewing its mark."""
    if any(map(is_notebook, paths)):
        raise Refusal(_RULE, "cannot be a hard link to or from a notebook; copy it instead")


def check_symlink(path: str, target: str) -> None:
    if is_notebook(path) and not is_notebook(target):
        raise Refusal(_RULE, "would put a link in a notebook's place that does not lead to a notebook")
