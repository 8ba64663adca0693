"""The guard of a project that the guest may change."""

import errno
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ....notebook_marks import is_notebook
from ....system.folding import fold
from .. import wire
from ..beneath import read_at, status_at, walk
from ..tree import Inode, Share, checked_path, inode_of
from . import git
from .authored import Authored
from .base import HIDDEN, PROTECTED, Refusal, quoted
from .databases import Databases
from .notebooks import Notebooks, check_hard_link, check_symlink
from .patterns import CHECKPOINTS
from .project_lock import ProjectLock
from .readonly import ReadOnlyProjectGuard
from .redirects import Change, Redirects
from .rules import AUTHORABLE, Rules
from .survey import WALK_TIMEOUT, Survey

_MAX_MOVED = 200_000  # The most entries in a renamed folder. Past this, EXDEV makes programs copy it.
_MAX_COUNTED = 1_000_000  # The most files that are tracked when hard links are counted.


def _not_authored(rule: str) -> Refusal:
    return Refusal(
        rule, f"{PROTECTED}: this kernel did not make it, or it was saved outside since", "protect"
    )


class ProjectGuard(ReadOnlyProjectGuard):
    def __init__(
        self,
        share: Share,
        rules: Rules,
        survey: Survey,
        authored: Authored,
        lock: ProjectLock,
        notebooks: Notebooks,
    ) -> None:
        super().__init__(rules, survey)
        self._share = share
        self._authored = authored
        self._lock = lock
        self._notebooks = notebooks
        self._redirects = Redirects(share, rules, survey, lock)
        self._databases = Databases(share.fd)
        self._linked: dict[Inode, int] = {}  # Files that the guest linked, and how many names they have.
        self._name_counts: Counter[int] | None = None

    def turn(self) -> ProjectLock:
        self._survey.wait()
        return self._lock

    def create(self, path: str, kind: int) -> None:
        if kind not in (stat.S_IFREG, stat.S_IFDIR):  # A host program that opened a FIFO would hang.
            raise Refusal("special files", "cannot be a FIFO or a socket in the project; use /tmp")
        self._check_name(path, kind == stat.S_IFDIR)
        self._check_repository(path)
        self._databases.check(path, None)
        if kind == stat.S_IFREG:
            self._notebooks.mark(path)

    def symlink(self, path: str, target: str) -> None:
        self._check_name(path, False)
        self._check_repository(path)
        check_symlink(path, target)
        self._redirects.check(Change(None, path, {path: target}))
        self._notebooks.mark(path)

    def link(self, old: str, new: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise Refusal("links", "cannot have a second name, as it is not a regular file")
        for path in (old, new):
            if rule := self._check_name(path, False):
                raise Refusal(rule, "cannot share its contents with a protected kind of file")
        check_hard_link(old, new)
        self._check_repository(new)
        self._databases.check(new, None)
        self.alter(old, status)
        if len(self._linked) >= _MAX_COUNTED:
            self._linked.clear()
        self._linked[inode_of(status)] = status.st_nlink + 1

    def set_mode(self, kind: int, mode: int) -> None:
        # A later survey could not list such a folder, and would miss the links and environments in it.
        if kind == stat.S_IFDIR and mode & 0o500 != 0o500:
            raise Refusal("closed folders", "must stay a folder that its owner can list and enter")

    def remove(self, path: str, status: os.stat_result) -> None:
        if not self._is_checkpoint(path, stat.S_ISDIR(status.st_mode)):
            self._check_existing(path, status)
        self._databases.removing(path, status)
        if stat.S_ISLNK(status.st_mode):
            self._redirects.check(Change(path, None, {}))
        self._losing_a_name(status)

    def rename(self, old: str, new: str, status: os.stat_result, replaced: os.stat_result | None) -> None:
        self._check_existing(old, status)
        self._check_arrival(old, new, status, replaced)
        self._databases.check(old, status)
        self._databases.check(new, replaced)
        self._check_repository(new)
        moved: dict[str, str] = {}
        notebooks = [] if stat.S_ISDIR(status.st_mode) else [new]
        if stat.S_ISDIR(status.st_mode):
            if git.is_repository(self._rules.markers(old)):
                self._check_repository_name(new)
            moved = dict(self._check_contents(old, new, notebooks))
        elif (target := self._survey.view(old)) is not None:
            check_symlink(new, target)
            moved = {new: target}
        elif status.st_nlink > 1:
            check_hard_link(new)
        if not stat.S_ISREG(status.st_mode) or (replaced and stat.S_ISLNK(replaced.st_mode)):
            self._redirects.check(Change(old, new, moved))
        for path in notebooks:
            self._notebooks.mark(path)
        if replaced is not None:
            self._losing_a_name(replaced)

    def alter(self, path: str, status: os.stat_result) -> None:
        self._check_existing(path, status)
        if stat.S_ISDIR(status.st_mode):
            if status.st_mode & 0o500 != 0o500:
                self._survey.repeat()  # The last survey could not list this folder.
        elif status.st_nlink > 1 and not self._has_only_writable_names(status):
            reason = "is a hard link to a notebook, a protected file or one outside the project; replace it"
            raise Refusal("hard links", reason)

    def write(self, path: str, status: os.stat_result, offset: int, data: memoryview | None) -> None:
        self.alter(path, status)
        self._databases.writing(path, status, offset, data)
        if self._rules.protecting(path, False) == git.CONFIG:
            now, offset = read_at(self._share.root, path, git.MAX_CONFIG + 1), min(offset, git.MAX_CONFIG + 1)
            start = now[:offset].ljust(offset, b"\0")
            self._check_config(start if data is None else start + data + now[offset + len(data) :])
        self._notebooks.mark(path)

    def changed(self, path: str, fd: int | None = None) -> None:
        if self._rules.protecting(path, False) in AUTHORABLE:
            status = status_at(self._share.root, path) if fd is None else os.fstat(fd)
            if status is not None and stat.S_ISREG(status.st_mode):
                self._authored.add(status)

    def put(self, path: str, replaced: os.stat_result | None, start: bytes) -> None:
        """Give a name a whole new file, as an apply does. ``start`` is long enough for a git config."""
        if replaced is not None:
            self._check_existing(path, replaced)
            self._databases.writing(path, replaced, replaced.st_size, None)
        self.create(path, stat.S_IFREG)
        if self._rules.protecting(path, False) == git.CONFIG:
            self._check_config(start)

    def authored(self, path: str, status: os.stat_result) -> None:
        """Call this after ``put``, with the status of the new file."""
        if self._rules.protecting(path, False) in AUTHORABLE:
            self._authored.add(status)

    def may_share_contents(self, path: str) -> bool:
        """Whether ``path`` may be a hard link."""
        return not is_notebook(path) and not self._rules.covering(path)

    def close(self) -> None:
        self._lock.close()

    def opened(self, path: str, fd: int) -> None:
        self._databases.opened(path, os.fstat(fd))

    def closed(self, inode: Inode) -> None:
        self._databases.closed(inode)

    def seen(self, inode: Inode) -> None:
        self._databases.seen(inode)

    def doubt_open_files(self) -> list[Inode]:
        return self._databases.doubt()

    def release_unseen(self) -> None:
        self._databases.release_unseen()

    def end_cell(self) -> None:
        self._databases.end_cell()
        self._name_counts = None
        self._authored.save()

    def _check_name(self, path: str, is_folder: bool) -> str | None:
        """Refuse a hidden or protected name. If its rule exempts authored files, return that rule."""
        if rule := self._rules.hiding(path, is_folder):
            raise Refusal(rule, HIDDEN)
        if (rule := self._rules.protecting(path, is_folder)) and rule not in AUTHORABLE:
            raise Refusal(rule, PROTECTED)
        return rule

    def _is_checkpoint(self, path: str, is_folder: bool) -> bool:
        """Whether this is one of JupyterLab's checkpoints, which may be deleted or moved with its folder.

        JupyterLab makes such a copy of each file that it shows. A notebook's checkpoint stays protected.
        """
        names = fold(path).split("/")
        return (
            names[-1 if is_folder else -2 :][0] == CHECKPOINTS
            and not names[-1].endswith(".ipynb")
            and self._rules.protecting(path, is_folder) == CHECKPOINTS
            and not self._rules.hiding(path, is_folder)
        )

    def _check_existing(self, path: str, status: os.stat_result) -> None:
        if (rule := self._check_name(path, stat.S_ISDIR(status.st_mode))) and not self._authored.holds(
            status
        ):
            raise _not_authored(rule)
        if status.st_nlink > 1 and (rule := self._rules.hidden_inodes.get(inode_of(status))):
            raise Refusal(rule, HIDDEN)

    def _check_arrival(
        self, old: str, new: str, status: os.stat_result, there: os.stat_result | None
    ) -> None:
        """Check the new name of something that is moved. A refusal's reason is worded for the old name."""
        try:
            if there is not None:
                self._check_existing(new, there)
            rule = self._check_name(new, stat.S_ISDIR(status.st_mode))
        except Refusal as refusal:
            reason = f"cannot be moved to {quoted(new)}, which {refusal.reason}"
            raise Refusal(refusal.rule, reason, refusal.setting, new) from None
        if rule and (status.st_nlink > 1 or not stat.S_ISREG(status.st_mode)):
            raise Refusal(rule, "cannot become a protected kind of file, as it is a link")
        if rule == git.CONFIG:
            self._check_config(read_at(self._share.root, old, git.MAX_CONFIG + 1))

    def _check_contents(self, old: str, new: str, notebooks: list[str]) -> Iterator[tuple[str, str]]:
        """Check every entry of a folder that is moved. Yields the new path and the target of each link.

        The new path of each notebook is added to ``notebooks``.
        """
        for count, (path, entry) in enumerate(walk(self._share.root, old, strict=True)):
            arrival, is_folder = checked_path(new + path[len(old) :]), entry.is_dir(follow_symlinks=False)
            if count >= _MAX_MOVED:
                raise wire.error(errno.EXDEV)
            if any(
                self._rules.hiding(each, is_folder)
                or (self._rules.protecting(each, is_folder) and not self._is_checkpoint(each, is_folder))
                for each in (path, arrival)
            ):
                try:
                    self._check_existing(path, status := entry.stat(follow_symlinks=False))
                    self._check_arrival(path, arrival, status, None)
                except Refusal as refusal:
                    reason = f"cannot be moved: {quoted(path)} {refusal.reason}"
                    raise Refusal(refusal.rule, reason, refusal.setting, refusal.path or path) from None
            if not is_folder and is_notebook(arrival):
                notebooks.append(arrival)
            if entry.is_symlink() and (target := self._survey.view(path)) is not None:
                yield arrival, target

    def _check_config(self, config: bytes) -> None:
        if objection := git.objection(config):
            raise Refusal(git.CONFIG, f"cannot hold {objection}, which git on the host would obey")

    def _check_repository(self, path: str) -> None:
        """Refuse the name that would make its folder a repository."""
        folder, _, name = path.rpartition("/")
        if (name := fold(name)) in git.MARKERS:
            markers = self._rules.markers(folder)
            if git.is_repository(markers | {name}) and not git.is_repository(markers):
                self._check_repository_name(folder)

    def _check_repository_name(self, folder: str) -> None:
        if folder.rpartition("/")[2] != ".git" and not self._rules.is_git_lifted(folder, True):
            raise Refusal("bare repositories", "would make a git repository in a folder not called .git")

    def _losing_a_name(self, status: os.stat_result) -> None:
        if self._linked.pop(inode := inode_of(status), None) == status.st_nlink and status.st_nlink > 2:
            self._linked[inode] = status.st_nlink - 1
        if self._name_counts and status.st_nlink > 1:
            self._name_counts[status.st_ino] -= 1

    def _has_only_writable_names(self, status: os.stat_result) -> bool:
        """Whether every hard link to a file is in the project, at a path that the guest may write to."""
        if self._linked.get(inode_of(status)) == status.st_nlink:
            return True
        if self._name_counts is None:  # The project is walked at most once in each cell.
            self._name_counts, deadline = Counter(), time.monotonic() + WALK_TIMEOUT
            for path, entry in islice(walk(self._share.root, ""), _MAX_COUNTED):
                if time.monotonic() > deadline:
                    break
                is_plain = entry.is_file(follow_symlinks=False) and not is_notebook(path)
                if is_plain and not self._rules.covering(path):
                    self._name_counts[entry.inode()] += 1
        same_filesystem = status.st_dev == os.fstat(self._share.fd).st_dev
        return same_filesystem and self._name_counts[status.st_ino] == status.st_nlink
