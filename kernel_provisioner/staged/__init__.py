"""Staged projects: where a sandbox's changes wait, what they come to, and the start of a fork's.

A *layer* is one kernel id's folder ``<state>/staged/<id>``. It has a *part* for the project, and one for each
writable mount. The files gate serves a part over its folder, and ``gates.files.staged`` also applies it.

    about.json           the format's version, the folders, and the rules that the kernel had
    view/format          it is written anew by a discard or a rewind
    view/PART/files/     each name that the sandbox made or touched, as it is now
    view/PART/taken      the version that each of these had before; see ``part``
    mixed                it exists if the kernel has also run unstaged
    kept/                the contents of the smaller of those versions, by digest
    cells/               an undo store for ``view``, which makes `diff --cell` and `undo` work within it
    base/PART/           only for a fork: the project as it was; see ``undo.forks``

Invariants:

- A name shows as ``files`` has it. If it is not there but is *taken*, it is deleted. Otherwise it shows as
  the base or the project has it.
- A name is taken after it is copied to ``files``, and released before it is removed from there. So a crash
  never makes a file seem deleted.
- ``view`` gives no meaning to inode numbers, so a copy of it shows the same files and has the same conflicts.
- A change to the layer is made under a lock on the layer's folder.
"""

from .changes import StagedChange, changes
from .layer import About, Layer, Root, layers
from .seeding import seed

__all__ = ["About", "Layer", "Root", "StagedChange", "changes", "layers", "seed"]
