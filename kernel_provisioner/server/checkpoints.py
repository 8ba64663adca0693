"""The routes for a kernel's checkpoints: listing, taking and removing them, rewinding and resuming.

A save or a restore can take longer than a proxy waits for an answer. So each is a *job*: if it has not ended
soon, the answer is status 202 with its id, and the client asks for its outcome until there is one.
"""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from .. import undo
from ..client.state import state_home
from ..control import checkpoints, sandboxes
from ..errors import Code, SandboxError
from ..protocol.control import MAX_LABEL
from .route import ID, Answer, Ordinal, Refusal, Route, Routes, in_thread

_MAX_CHECKPOINTS = 500  # The newest are listed.
_MAX_CELLS = 5_000  # Of those that can be returned to.
_MAX_RANGES = 200  # Of the cells that one checkpoint is without.
_MAX_PROBLEMS = 50
_KEPT_JOBS = 64  # Ended ones, for clients that have yet to ask.
_WAIT = 20.0  # Seconds. Proxies commonly give up after 30 or 60.
# These are apart from the other routes' threads, so that long rewinds never hold up a status.
_THREADS = ThreadPoolExecutor(max_workers=8, thread_name_prefix="jupyter-sandbox-job")

_Name = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL)]
_jobs: dict[tuple[str, str], Future[Answer]] = {}  # By kernel and job, oldest first.


class _Route(Route):
    """A rewind changes both files and a kernel, so it needs the consent for each."""

    resource = "contents"
    other_resources = ("kernels",)

    class Wait(Struct):
        wait: Annotated[float, Meta(ge=0, le=_WAIT)] = _WAIT

    async def require(self, kernel_id: str, wanted: str | int) -> None:
        """A checkpoint that does not exist gives status 404."""
        await in_thread(lambda: checkpoints.index(state_home(), kernel_id).find(wanted))

    async def start(self, kernel_id: str, work: Callable[[sandboxes.RunningSandbox], Answer]) -> Answer:
        wait, job = self.query(self.Wait).wait, secrets.token_hex(8)
        for ended in [key for key, each in _jobs.items() if each.done()][:-_KEPT_JOBS]:
            del _jobs[ended]
        _jobs[kernel_id, job] = _THREADS.submit(lambda: work(sandboxes.get(kernel_id)))
        return await self.outcome(kernel_id, job, wait)

    async def outcome(self, kernel_id: str, job: str, wait: float) -> Answer:
        if not (future := _jobs.get((kernel_id, job))):
            raise Refusal(404, "The server no longer knows how that ended. The audit log says.")
        waited = asyncio.wrap_future(future)
        waited.add_done_callback(asyncio.Future.exception)  # Else asyncio would log the guest's text.
        await asyncio.wait([waited], timeout=wait)
        if future.done():
            return future.result()
        self.set_status(202)
        return {"job": job}


class Listing(_Route):
    async def look(self, *path: str) -> Answer:
        index = await in_thread(lambda: checkpoints.index(state_home(), path[0]))
        return {
            "checkpoints": [
                msgspec.to_builtins(each.checkpoint) | {"taken_back": each.taken_back[-_MAX_RANGES:]}
                for each in index.listed[-_MAX_CHECKPOINTS:]
            ],
            "before": dict(sorted(index.before.items())[-_MAX_CELLS:]),
            "paused": index.paused,
        }


class Take(_Route):
    class Body(Struct, forbid_unknown_fields=True):
        label: _Name | None = None

    async def act(self, *path: str) -> Answer:
        label = self.body(self.Body).label
        return await self.start(
            path[0], lambda sandbox: {"checkpoint": msgspec.to_builtins(checkpoints.take(sandbox, label))}
        )


class Remove(_Route):
    class Body(Struct, forbid_unknown_fields=True):
        checkpoint: _Name

    async def act(self, *path: str) -> Answer:
        wanted = self.body(self.Body).checkpoint
        await self.require(path[0], wanted)

        def work(sandbox: sandboxes.RunningSandbox) -> Answer:
            checkpoints.remove(sandbox, wanted)
            return {}

        return await self.start(path[0], work)


class Rewind(_Route):
    class Body(Struct, forbid_unknown_fields=True):
        cell: Ordinal | None = None
        checkpoint: _Name | None = None
        force: bool = False

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        if not (to := body.cell or body.checkpoint) or (body.cell and body.checkpoint):
            raise Refusal(400, "Give either the cell to go back before, or a checkpoint.")
        await self.require(path[0], to)
        return await self.start(path[0], lambda sandbox: self._rewind(sandbox, to, body.force))

    @staticmethod
    def _rewind(sandbox: sandboxes.RunningSandbox, to: str | int, force: bool) -> Answer:
        try:
            rewound = checkpoints.rewind(sandbox, to, force)
        except undo.Conflict as conflict:
            listed = [asdict(each) for each in conflict.conflicts[:_MAX_PROBLEMS]]
            raise Refusal(409, str(conflict), conflicts=listed, total=len(conflict.conflicts)) from None
        except SandboxError as error:
            if error.code is Code.NEEDS_FORCE:
                raise Refusal(409, str(error), needs_force=True) from None
            raise
        files = rewound.files
        return {
            "checkpoint": rewound.checkpoint.id,
            "previous": rewound.previous and rewound.previous.id,
            "restored": files.count,
            "left": [
                {"path": each["path"], "reason": each["unrestorable"]} for each in files.left[:_MAX_PROBLEMS]
            ],
            "left_total": len(files.left),
            "warnings": files.warnings[-_MAX_PROBLEMS:],
        }


class Resume(_Route):
    async def act(self, *path: str) -> Answer:
        def work(sandbox: sandboxes.RunningSandbox) -> Answer:
            checkpoints.resume(sandbox)
            return {}

        return await self.start(path[0], work)


class Job(_Route):
    class Query(_Route.Wait, kw_only=True):
        job: _Name

    async def look(self, *path: str) -> Answer:
        query = self.query(self.Query)
        return await self.outcome(path[0], query.job, query.wait)


ROUTES: Routes = [
    (f"kernels/{ID}/checkpoints", Listing),
    (f"kernels/{ID}/checkpoint", Take),
    (f"kernels/{ID}/checkpoints/remove", Remove),
    (f"kernels/{ID}/rewind", Rewind),
    (f"kernels/{ID}/resume", Resume),
    (f"kernels/{ID}/outcome", Job),
]
