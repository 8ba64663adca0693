"""Undo: keep what the guest's changes would destroy, show those changes, and take them back.

A *store* is one kernel id's folder in the state directory. It holds a journal and the originals,
and a store of the same form for each writable mount.
A *step* is the changes of one cell, one undo or one redo. The journal is a sequence of steps.
An *original* is a file's contents, saved just before a change would have destroyed them.
A *patch* is the ranges that one step overwrote or cut off in a large file, saved in place of the whole file.
A *name* is a path in the project. It is *settled* once the journal records the state that a step left it in;
any later difference is then a change from *outside* the sandbox.

Invariants:

- A name's state is in the journal before the name changes. Kept bytes never change and are never dropped.
- A patch is laid only over the very contents that its step left. If that is in doubt, the file is left alone.
- Undo records its own work as a step, so an undo can be undone, and can be run again if it is killed.
- Undo changes only names that are in the journal, and follows no symbolic link to reach them.
"""

from .failures import CannotKeep, is_over_limit
from .journal import mount_store, positions
from .listing import Change, Entry, text_diff
from .operations import Conflict, Result, changes, gaps, redo, undo, undo_to
from .plan import Problem
from .recorder import Recorder
from .restoration import Stopped

__all__ = [
    "CannotKeep",
    "Change",
    "Conflict",
    "Entry",
    "Problem",
    "Recorder",
    "Result",
    "Stopped",
    "changes",
    "gaps",
    "is_over_limit",
    "mount_store",
    "positions",
    "redo",
    "text_diff",
    "undo",
    "undo_to",
]
