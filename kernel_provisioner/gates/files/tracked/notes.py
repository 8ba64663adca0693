"""Tells the user when git in the sandbox leaves its index and the project's files out of step.

Git holds ``index.lock`` while it changes a working tree. It renames that file to ``index`` if it goes on, and
deletes it if it gives up. So a refusal between the lock's creation and its end is a file that git could not
update, and the way in which the lock ends says what state git is in.
"""

import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ....system.symlinks import join
from ..guards.base import quoted
from ..report import Report
from ..tree import Share
from .index import Entry, Unreadable
from .repositories import Index, Repositories, Repository

LOCK = "/index.lock"

_MAX_LOCKS = 16  # Repositories that git changes at one time.
_MAX_PATHS = 1000  # Refused paths that are remembered for one lock, and stale ones for the project.
_MAX_NAMED = 10

_WENT_ON = (
    "git went on without updating {}, which the sandbox may not change. git's index has the new state, and "
    "your files have the old one, which a later `git commit -a` would record. To finish, run `git status` "
    "outside the sandbox, save any edits of yours in these files, then `git restore` them, or delete those "
    "that git no longer tracks."
)
_STOPPED = (
    "git stopped because it could not update {}, which the sandbox may not change. Its branch and index are "
    "as before, but it may have changed other files or made a stash. See `git status` before you commit, and "
    "run the command outside the sandbox."
)
_STAGED = (
    "git's index now has the old state of {}, which git had not been able to update in the sandbox. If "
    "`git add` or `git commit -a` did this, it takes back a change from an earlier checkout or merge. Check "
    "`git diff --cached` and `git show`, and restore these files outside the sandbox."
)


@dataclass
class _Lock:
    repository: Repository
    refused: set[str] = field(default_factory=set)
    before: Index | None = None


class GitNotes:
    def __init__(self, report: Report, repositories: Repositories) -> None:
        self._report = report
        self._repositories = repositories
        self._locks: dict[tuple[Share, str], _Lock] = {}  # By the lock's path.
        self._stale: set[str] = set()  # The paths that git went on without.

    def created(self, share: Share, path: str) -> None:
        """Called after the guest has made a file whose path ends in ``LOCK``."""
        if not share.is_project or not (found := self._repositories.at(share, path.removesuffix(LOCK))):
            return
        lock = self._locks[share, path] = _Lock(found)
        if len(self._locks) > _MAX_LOCKS:
            del self._locks[next(iter(self._locks))]
        # Only a lock's holder may replace the index, so this is the one that the lock will replace.
        with suppress(Unreadable):
            lock.before = self._repositories.index(share, found)

    def refused(self, share: Share, path: str) -> None:
        """Called when the guest was refused a change at ``path``."""
        if self._locks and share.is_project and ".git" not in path.split("/"):
            for repository in self._repositories.above(share, path):
                if (lock := self._locks.get((share, repository.folder + LOCK))) and len(
                    lock.refused
                ) < _MAX_PATHS:
                    lock.refused.add(path)

    def removed(self, share: Share, path: str) -> None:
        """Called after the guest has deleted a file whose path ends in ``LOCK``."""
        if share.is_project and (lock := self._locks.pop((share, path), None)):
            self._note(_STOPPED, lock.refused)

    def renamed(self, share: Share, path: str) -> None:
        """Called after the guest has renamed a file whose path ends in ``LOCK``."""
        if not share.is_project or not (lock := self._locks.pop((share, path), None)):
            return
        behind, staged = set(lock.refused), set()
        for changed, old, new in self._changes(share, lock):
            if changed in behind or _is_hidden(share, changed):
                behind.add(changed)
            elif (new is None or new.was_written) and self._was_stale(share, changed, old):
                staged.add(changed)
            self._stale.discard(changed)
        if len(self._stale) < _MAX_PATHS:
            self._stale.update(lock.refused)
        self._note(_WENT_ON, behind)
        self._note(_STAGED, staged)

    def _changes(self, share: Share, lock: _Lock) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        """Yield the path and the old and new entry of each file that has another version in the new index."""
        if lock.before is None:
            return
        try:
            before, after = lock.before.entries, self._repositories.index(share, lock.repository).entries
        except Unreadable:
            return
        for path, old in before.items():
            if not old.is_same_version(new := after.get(path)):
                yield join(lock.repository.top, path), old, new
        for path in after.keys() - before.keys():
            yield join(lock.repository.top, path), None, after[path]

    def _was_stale(self, share: Share, path: str, old: Entry | None) -> bool:
        """Whether git had failed to write an entry. The index shows that even if another kernel ran git."""
        if path in self._stale or any(above in self._stale for above in _folders_above(path)):
            return True
        if old is None or old.was_written:
            return False
        return share.guard.is_protected(path) or stat.S_ISLNK(old.mode)

    def _note(self, text: str, paths: Collection[str]) -> None:
        if paths:
            named = ", ".join(map(quoted, sorted(paths)[:_MAX_NAMED]))
            more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
            self._report.note(text.format(named + more), urgent=True)


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _is_hidden(share: Share, path: str) -> bool:
    return share.guard.hiding(path, False) is not None
