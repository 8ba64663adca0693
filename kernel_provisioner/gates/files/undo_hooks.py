"""Saves the project's originals for undo before each change, and decides what happens if that fails."""

import os
from collections.abc import Callable
from pathlib import Path

from ...policy import Policy, raising
from ...undo import CannotKeep, Recorder, is_over_limit, mount_store, positions
from .guards.base import Refusal
from .report import Report
from .tree import Share

_MAX_TEXT = 400


class UndoHooks:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._policy = Policy()
        self._recorders: dict[Share, Recorder] = {}
        self._refusing = False
        self._cell: int | None = None

    def watch(self, project: Share, store: Path, policy: Policy) -> None:
        self._policy, self._refusing = policy, policy.profile != "notebook"
        path, fd = project.path, project.fd
        if staged := project.staged:
            store, path, fd = staged.store(), staged.files.path, staged.view.top
        elif project.area == "mount":
            store = mount_store(store, project.path)
        recorder = Recorder(store, Path(path), policy.undo_max_size, self._refusing, fd)
        for other in self._recorders.values():
            recorder.share_limit(other)
        recorder.begin(self._cell)
        self._recorders[project] = recorder

    def watch_again(self, staged: Share) -> None:
        """A discard has begun a new store."""
        self._recorders.pop(staged).close()
        self.watch(staged, Path(), self._policy)

    def end_step(self, share: Share) -> None:
        self._recorders[share].end_step()

    def note_gap(self, share: Share, reason: str) -> None:
        self._recorders[share].note_gap(reason)

    def before_change(self, share: Share, path: str, contents: bool = True) -> None:
        self._keep(share, lambda recorder: recorder.before_change(path, contents))

    def before_write(
        self, share: Share, path: str, status: os.stat_result, start: int, end: int | None
    ) -> None:
        """The bytes from ``start`` to ``end`` are about to change. With no ``end``, the file is resized."""
        self._keep(share, lambda recorder: recorder.before_write(path, status, start, end))

    def after_change(self, share: Share, path: str, fd: int) -> None:
        """Note how the guest left a file, so that a further difference is known to be from outside."""
        if recorder := self._recorders.get(share):
            recorder.after_change(path, fd)

    def before_link(self, share: Share, old: str, new: str) -> None:
        self._keep(share, lambda recorder: recorder.before_link(old, new))

    def before_remove(self, share: Share, path: str) -> None:
        self._keep(share, lambda recorder: recorder.before_remove(path))

    def before_rename(self, share: Share, old: str, new: str) -> None:
        self._keep(share, lambda recorder: recorder.before_rename(old, new))

    def after_vacating(self, share: Share, path: str) -> None:
        if recorder := self._recorders.get(share):
            recorder.after_vacating(path)

    def begin(self, cell: int | None) -> None:
        self._cell = cell or self._cell
        for recorder in self._recorders.values():
            recorder.begin(cell)

    def mark(self, store: Path) -> dict[str, int]:
        """End the present steps, and return where the next ones will begin."""
        for recorder in self._recorders.values():
            recorder.end_step()
        return positions(store)

    def is_unsettled(self) -> bool:
        return any(recorder.unsettled for recorder in self._recorders.values())

    def settle(self) -> None:
        for recorder in self._recorders.values():
            recorder.settle()

    def settle_if_due(self) -> None:
        for recorder in self._recorders.values():
            recorder.settle_if_due()

    def close(self) -> None:
        for recorder in self._recorders.values():
            recorder.close()

    def _keep(self, share: Share, call: Callable[[Recorder], None]) -> None:
        if (recorder := self._recorders.get(share)) is None:
            return
        try:
            call(recorder)
        except CannotKeep as error:
            text = "".join(each if each.isprintable() else "?" for each in str(error)[:_MAX_TEXT])
            limit = self._policy.undo_max_size
            advice = f" {raising('undo_max_size', limit)}" if limit and is_over_limit(error) else ""
            if self._refusing:
                raise Refusal("undo", f"stays as it is. {text}{advice}".rstrip(".")) from None
            self._report.limit("undo_max_size", limit, "noted", f"{text} The change went ahead.{advice}")
