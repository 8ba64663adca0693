"""The API for asyncio."""

import asyncio
import errno
import io
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from ..control import checkpoints
from ..errors import Code, SandboxError
from . import arguments, calls, processes, transfers
from .arguments import Command, Size, Variables
from .asking import OnAsk
from .channels import Cell, Replayed
from .checkpoints import result_of, shown, wanted
from .forking import Plan
from .history import Paths
from .kernel import Kernel
from .listing import AsyncListing, Labels, checked_labels
from .processes import AsyncProcess
from .results import (
    Change,
    Checkpoint,
    FileInfo,
    Forward,
    Output,
    Port,
    Result,
    Transfer,
    UndoResult,
)
from .running import Duration, Running, bounded, command_cell, of_shell
from .settings import checked
from .streams import Streams
from .transfers import Place

PathName = str | os.PathLike[str]
OnText = Callable[[str], object] | None
OnOutput = Callable[[Output], object] | None


class AsyncSandbox(AsyncListing, Running):
    """A sandboxed Python kernel. It starts on entering ``async with``, and is destroyed on leaving it.

    The keywords are the settings, with the ``agent`` profile by default. Without ``project`` it works in an
    empty temporary folder. Calls run one at a time, in order. Cancelling one stops its cell.

    With ``unlisted_hosts="ask"``, ``on_ask`` decides on each connection to an unlisted host. It may be a
    coroutine function, gets a ``HostRequest``, and returns True, False, "kernel" or "always".
    """

    def __init__(
        self, project: PathName | None = None, *, on_ask: OnAsk = None, labels: Labels = None, **settings: Any
    ) -> None:
        if on_ask is not None and not callable(on_ask):
            raise TypeError(f"on_ask must be a function, not {type(on_ask).__name__}.")
        self._kernel = Kernel(
            checked({"project": project, **settings}, "Sandbox"), checked_labels(labels), on_ask
        )
        self._notes: list[str] = []

    @cached_property
    def _streams(self) -> Streams:
        return Streams(self._kernel)

    @property
    def id(self) -> str:
        """The ``ID`` that ``jupyter sandbox`` takes. A restart keeps it."""
        return self._kernel.id

    @property
    def project(self) -> Path | None:
        """The shared folder, which has this path inside too. None if ``project_mode`` is ``none``."""
        self._kernel.check_started()
        project = self._kernel.launch.claim.project
        return Path(project) if project else None

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._kernel.labels)

    @classmethod
    async def connect(cls, id: str, *, on_ask: OnAsk = None) -> Self:
        """A further handle of one of this user's sandboxes, which is resumed if it is paused."""
        box = cls(on_ask=on_ask)
        await box._kernel.connect(arguments.text(id, "id"))
        return box

    async def detach(self) -> None:
        """Let the sandbox outlive this handle, its block and this process. The handle goes on working."""
        await self._kernel.detach()

    async def start(self) -> Self:
        await self._kernel.start()
        return self

    async def close(self) -> None:
        """Let the kernel exit, then destroy the sandbox and a temporary project. It may be called twice."""
        await self._kernel.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self._kernel.leave_block()

    # Code

    async def run(
        self,
        code: str,
        *,
        timeout: Duration = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_output: OnOutput = None,
    ) -> Result:
        """Run ``code`` as a cell. Its exceptions, and the limits that it meets, are in the result.

        ``timeout`` stands in for ``cell_timeout``. The callbacks, which may be coroutine functions, get each
        piece of text, and each output of any kind, as it arrives.
        """
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "output": on_output}
        result, _ = await self._call(
            Cell(bounded(code), history=True).keep("run"), timeout, callbacks, pager=True
        )
        return result

    async def shell(
        self,
        command: Command,
        *,
        cwd: PathName | None = None,
        env: Variables = None,
        stdin: bytes | str | None = None,
        timeout: Duration = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
    ) -> Result:
        """Run a line with bash, or else sh, or a list as it is. The result has its ``exit_code``.

        ``cwd`` starts at the project. ``env`` adds variables, and ``stdin`` is all of its input.
        """
        folder = self._inside("" if cwd is None else cwd, "cwd")
        cell = command_cell("shell", command, env, stdin, folder).keep("shell")
        result, answer = await self._call(cell, timeout, {"stdout": on_stdout, "stderr": on_stderr})
        return of_shell(result, answer, folder)

    async def result(
        self,
        cell: int | None = None,
        *,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_output: OnOutput = None,
    ) -> Result | None:
        """Wait for the result of any caller's latest ``run`` or ``shell``, or of the one that was ``cell``.

        The callbacks get its output from the start. It is None if there has been no such call.
        """
        if cell is not None and (type(cell) is not int or cell < 1):
            raise ValueError(f"cell must be a cell's number, not {cell!r}.")
        self._kernel.check_open()
        history = self._kernel.history
        start = await asyncio.to_thread(history.start_of, cell) if cell else None
        replayed = Replayed(start["cell_id"] if start else "" if cell else None)
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "output": on_output}
        result, answer = await self._call(replayed, None, callbacks)
        if not replayed.kind and not result.error:
            if cell:
                raise SandboxError(f"No result of cell {cell} is kept.", code=Code.NOT_FOUND)
            return None
        events = await asyncio.to_thread(history.earlier_events, replayed.id)
        result = replace(result, cell=events.cell, events=events.records, events_cut=events.cut)
        return of_shell(result, answer, "") if replayed.kind == "shell" else result

    async def spawn(
        self,
        command: Command,
        *,
        cwd: PathName | None = None,
        env: Variables = None,
        stdin: bytes | str | None = None,
        max_output: Size = "1MiB",
    ) -> AsyncProcess:
        """Start ``command`` as ``shell`` would, and return at once. Its latest ``max_output`` is kept."""
        if (kept := arguments.size(max_output, "max_output", 1)) > processes.MAX_KEPT:
            raise ValueError(f"max_output can be up to {processes.MAX_KEPT >> 20} MiB. Send more to a file.")
        folder = self._inside("" if cwd is None else cwd, "cwd")
        cell = command_cell("spawn", command, env, stdin, folder, os.urandom(4).hex(), kept)
        state, _ = await self._answer(cell, "spawn", lambda answer: calls.value(answer, processes.State, ""))
        return AsyncProcess(self._streams, state)

    async def processes(self) -> list[AsyncProcess]:
        """What any caller has spawned here, oldest first. Each reads from the start of what is kept."""
        return await processes.listed(self._streams)

    async def process(self, id: str) -> AsyncProcess:
        """One of ``processes``, by its ``id``."""
        return await processes.found(self._streams, id)

    async def interrupt(self) -> None:
        """Stop the call that is running, as a timeout would. Its error is ``KeyboardInterrupt``."""
        await self._kernel.interrupt()

    # Files

    async def read_file(self, path: PathName, *, max_size: Size = "1GiB") -> bytes:
        """A file as the sandbox sees it. A relative path starts at the project. Raises ``OSError``."""
        limit = arguments.size(max_size, "max_size")
        at_once = min(limit, calls.MAX_FILE)
        try:
            read = partial(calls.contents, max_size=at_once)
            data: bytes = await self._file_call(read, "read_file", path, at_once)
            return data
        except OSError as error:
            if error.errno != errno.EFBIG or limit == at_once:
                raise
        await self.download(path, whole := io.BytesIO(), max_size=limit)
        return whole.getvalue()

    async def write_file(self, path: PathName, data: bytes | str) -> None:
        """Make or replace a file, and its folders, with the sandbox's rights. Text is written as UTF-8."""
        data = arguments.data(data, "data")
        if len(data) > calls.MAX_FILE:
            await self.upload(io.BytesIO(data), path)
        else:
            await self._file_call(calls.written, "write_file", path, buffers=(data,))

    async def upload(self, source: Place, path: PathName, *, timeout: Duration = None) -> Transfer:
        """Copy a file or a folder of the host's, or the rest of an open binary file, to ``path``."""
        inside, call = self._inside(path), partial(self._transfer, "upload", timeout)
        frames = transfers.frames_of(source)
        transfers.check_apart(source, inside, self._kernel.launch.claim)
        return await transfers.upload(self._streams, call, frames, inside)

    async def download(
        self, path: PathName, destination: Place, *, max_size: Size = "10GiB", timeout: Duration = None
    ) -> Transfer:
        """Copy a file or a folder to ``destination``, whole or not at all; or a file into an open one."""
        inside, call = self._inside(path), partial(self._transfer, "download", timeout)
        receiver = transfers.receiver_for(destination, arguments.size(max_size, "max_size"), os.fspath(path))
        return await transfers.download(self._streams, call, receiver, inside)

    async def _transfer(self, name: str, timeout: Duration, cell: Cell) -> int | None:
        return (await self._answer(cell, name, lambda answer: calls.written(answer, ""), timeout))[1]

    async def list_files(self, path: PathName = ".") -> list[FileInfo]:
        """One folder's entries, by name."""
        entries: list[FileInfo] = await self._file_call(calls.listing, "list_files", path, calls.MAX_ENTRIES)
        return entries

    # Changes

    async def diff(self, cell: int = 1, *, only: bool = False) -> list[Change]:
        """How the project differs from before ``cell``. With ``only``, what that one cell did."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.diff, cell, only)

    async def undo(self, cell: int = 1, *, force: bool = False) -> UndoResult:
        """Put the project back as it was before ``cell``. ``force`` overwrites changes from outside."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.undo, cell, False, force)

    async def redo(self, *, force: bool = False) -> UndoResult:
        """Take back the last undo."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.undo, 1, True, force)

    async def patch(self, paths: Paths = None) -> str:
        """What ``diff`` lists, or the part at ``paths``, as text for ``git apply``."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.patch, paths)

    async def apply(self, paths: Paths = None, *, force: bool = False) -> UndoResult:
        """Put the staged changes, or those at ``paths``, into the project. ``undo`` takes that back."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.apply, paths, force)

    async def discard(self) -> UndoResult:
        """Drop all staged changes for good."""
        self._kernel.check_started()
        return await asyncio.to_thread(self._kernel.history.discard)

    # Checkpoints

    async def checkpoint(self, label: str | None = None) -> Checkpoint:
        """Save the variables, processes and files. Open network connections are closed."""
        async with self._kernel.turn():
            return shown(await self._kernel.control(lambda sandbox: checkpoints.take(sandbox, label)))

    async def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        self._kernel.check_started()
        index = await asyncio.to_thread(checkpoints.index, self._kernel.launch.state, self.id)
        return [*map(shown, index.checkpoints)]

    async def remove_checkpoint(self, point: Checkpoint | str) -> None:
        """By itself, its id or its label."""
        await self._kernel.control(lambda sandbox: checkpoints.remove(sandbox, str(wanted(point))))

    async def rewind(self, to: Checkpoint | str | int, *, force: bool = False) -> UndoResult:
        """Go back to a checkpoint, or to before a cell. A sandbox that was lost is first restarted."""
        target, kernel = wanted(to), self._kernel
        async with kernel.turn():
            await kernel.restart_if_lost()
            return result_of(await kernel.control(lambda sandbox: checkpoints.rewind(sandbox, target, force)))

    async def pause(self) -> None:
        """Save the sandbox to disk, and free its memory and processes. The next call resumes it."""
        await self._kernel.pause()

    async def fork(self, point: Checkpoint | str | int | None = None, *, labels: Labels = None) -> Self:
        """A new sandbox that starts as this one is now, or was at ``point``. Its project is staged."""
        box = type(self)(on_ask=self._kernel.on_ask, labels=labels)
        await box._kernel.start(await self._plan_fork(point, box))
        return box

    async def _plan_fork(self, point: Checkpoint | str | int | None, box: "AsyncSandbox") -> Plan:
        return await self._kernel.plan_fork(None if point is None else wanted(point, "point"), box.labels)

    # Ports

    async def forward(self, port: int) -> Forward:
        """Open a port that ``ports`` covers, for HTTP and WebSockets. A restart closes it."""
        opened = await self._kernel.control(lambda sandbox: sandbox.forward(port))
        return Forward(port, opened.url, opened.browser_url)

    async def unforward(self, port: int) -> None:
        """Close an open port, with its connections."""
        await self._kernel.control(lambda sandbox: sandbox.unforward(port))

    async def ports(self) -> list[Port]:
        """The ports that something in the sandbox listens on, and those that are open."""
        found = await self._kernel.control(lambda sandbox: sandbox.ports())
        return [Port(each.port, each.command, each.open) for each in found]

    # The policy and the clocks

    async def allow(self, host: str) -> None:
        """Add a rule as in ``allow_hosts``, within the administrator's ceiling. A restart keeps it."""
        await self._kernel.control(lambda sandbox: sandbox.allow(host))

    async def revoke(self, host: str) -> None:
        """Take a host away, and close the connections to it. A restart does not give it back."""
        await self._kernel.control(lambda sandbox: sandbox.revoke(host))

    async def new_task(self) -> None:
        """Begin a new task, with all of ``task_timeout`` before it."""
        async with self._kernel.turn():
            self._kernel.launch.check_new_task()
            await self._kernel.control(lambda sandbox: sandbox.new_task())

    async def restart(self, *, keep_clocks: bool = False) -> None:
        """Go on in a fresh sandbox, with the same files and no variables. A running call is lost.

        Give ``keep_clocks`` where a model asks for the restart. The task and the lifetime then run on, and a
        sandbox that has expired or that someone has killed stays ended.
        """
        await self._kernel.restart(keep_clocks)
