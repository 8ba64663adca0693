"""The routes for what a kernel changed in the project: the diff, and taking it back."""

from dataclasses import asdict

from msgspec import Struct

from .. import undo
from ..client.state import state_home
from ..control.changes import changes_of, diff_text, take_back
from ..control.staging import takes_back_an_apply
from ..staged import Layer
from .logs import reader_for
from .route import ID, Answer, Count, Ordinal, Refusal, Route, Routes, in_thread

PAGE = 50  # Changes in one answer,
_PAGE_TEXT = 500_000  # or fewer, once their diffs have this many characters.


def page_of(changes: list[undo.Change], offset: int) -> list[Answer]:
    page, text = list[Answer](), 0
    for change in changes[offset : offset + PAGE]:
        diff = diff_text(change)
        page.append(change.to_json() | {"diff": diff, "cells": change.cells[-PAGE:]})
        if (text := text + len(diff)) >= _PAGE_TEXT:
            break
    return page


def conflict_refusal(conflict: undo.Conflict) -> Refusal:
    found = conflict.conflicts
    return Refusal(409, str(conflict), conflicts=[asdict(each) for each in found[:PAGE]], total=len(found))


class Changes(Route):
    resource = "contents"

    class Query(Struct):
        cell: Ordinal = 1
        only: bool = False
        offset: Count = 0

    async def look(self, *path: str) -> Answer:
        return await in_thread(self._page, path[0], self.query(self.Query))

    @staticmethod
    def _page(kernel_id: str, query: Query) -> Answer:
        reader_for(kernel_id)
        changes, gaps = changes_of(state_home(), kernel_id, query.cell, query.only)
        layer = Layer(state_home(), kernel_id)
        return {
            "changes": page_of(changes, query.offset),
            "applied": layer.exists() and takes_back_an_apply(layer, query.cell, redo=False),
            "total": len(changes),
            "by_later_cells": sum(max(each.cells, default=0) > query.cell for each in changes),
            "gaps": gaps[:PAGE],
        }


class Undo(Route):
    resource = "contents"

    class Body(Struct, forbid_unknown_fields=True):
        cell: Ordinal | None = None
        redo: bool = False
        force: bool = False

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        if body.redo == (body.cell is not None):
            raise Refusal(400, "Give either the cell to go back before, or redo.")
        return await in_thread(self._take_back, path[0], body)

    @staticmethod
    def _take_back(kernel_id: str, body: Body) -> Answer:
        reader_for(kernel_id)
        warnings: list[str] = []
        try:
            result = take_back(
                state_home(),
                kernel_id,
                body.cell or 1,
                redo=body.redo,
                force=body.force,
                warn=warnings.append,
            )
        except undo.Conflict as conflict:
            raise conflict_refusal(conflict) from None
        return {
            "restored": len(result.restored),
            "left": [{"path": each.path, "reason": each.unrestorable} for each in result.left[:PAGE]],
            "left_total": len(result.left),
            "warnings": result.gaps[:PAGE] + warnings,
        }


ROUTES: Routes = [(f"logs/{ID}/changes", Changes), (f"logs/{ID}/undo", Undo)]
