"""The API for code that blocks: an ``AsyncSandbox`` on an event loop and a thread of its own."""

import asyncio
import os
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from ..errors import SandboxError
from . import arguments
from .arguments import Command, Size, Variables
from .asking import OnAsk, on_a_thread
from .asynchronous import AsyncSandbox, OnOutput, OnText, PathName
from .history import Paths
from .kernel import CLOSED
from .listing import Labels, Listing
from .processes import Process
from .results import Change, Checkpoint, FileInfo, Forward, Port, Result, Transfer, UndoResult
from .running import Duration
from .transfers import Place

T = TypeVar("T")

_FINALIZING = 15.0  # Seconds that a sandbox that was never closed may hold up the garbage collector.

# What the waiting thread is to do next. None says that the call is over.
_Errands = queue.SimpleQueue[Callable[[], object] | None]


class _SameThread(ThreadPoolExecutor):
    """The loop serves one sandbox, so it may block. A real pool refuses work once Python begins to exit."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(work(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


class _Loop:
    """Runs until ``stop``, and then until the sandbox is closed and each call has had its answer."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_SameThread())
        self._stopping = asyncio.Event()
        self._lock = threading.RLock()
        self._stopped = self._for_good = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(box,), name="jupyter-sandbox", daemon=True)
        self._thread.start()

    def _run(self, box: AsyncSandbox) -> None:
        async def main() -> None:
            await self._stopping.wait()
            await box._kernel.close(self._for_good or box._kernel.ends_with_handle)
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)

        try:
            self._loop.run_until_complete(main())
        finally:
            self._loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        forked = os.getpid() != self._pid
        if not forked:
            with self._lock:
                if not self._stopped:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise SandboxError("A sandbox can be used only by the process that made it." if forked else CLOSED)

    @property
    def is_stopped(self) -> bool:
        return self._stopped or os.getpid() != self._pid

    def stop(self, for_good: bool) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                if not self._stopped:
                    self._stopped, self._for_good = True, for_good
                    self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def finalize(self) -> None:
        """The garbage collector calls this on any thread, perhaps holding a lock that the loop needs."""
        self.stop(for_good=False)
        if threading.current_thread() is not self._thread:
            self._thread.join(_FINALIZING)


class Sandbox(Listing):
    """A sandboxed Python kernel. It starts at once, and is destroyed on leaving a ``with`` block.

    The keywords are the settings, with the ``agent`` profile by default. Without ``project`` it works in an
    empty temporary folder. Any thread may use it, even one that runs an event loop. Calls run one at a time,
    in order. A ``KeyboardInterrupt`` during one stops its cell.

    With ``unlisted_hosts="ask"``, ``on_ask`` decides on each connection to an unlisted host. It runs on a
    thread of its own, gets a ``HostRequest``, and returns True, False, "kernel" or "always".
    """

    def __init__(
        self, project: PathName | None = None, *, on_ask: OnAsk = None, labels: Labels = None, **settings: Any
    ) -> None:
        box = AsyncSandbox(project, on_ask=_threaded(on_ask), labels=labels, **settings)
        self._open(box, box.start())

    @classmethod
    def connect(cls, id: str, *, on_ask: OnAsk = None) -> Self:
        """A further handle of one of this user's sandboxes, which is resumed if it is paused."""
        handle, box = cls.__new__(cls), AsyncSandbox(on_ask=_threaded(on_ask))
        handle._open(box, box._kernel.connect(arguments.text(id, "id")))
        return handle

    def _open(self, box: AsyncSandbox, opening: Coroutine[Any, Any, object]) -> None:
        self._box = box
        self._loop = _Loop(self._box)
        # The program's own exit handlers may still use it. After the exit, the warden shuts the kernel down.
        weakref.finalize(self, self._loop.finalize).atexit = False
        try:
            self._wait(opening)
        except BaseException:
            self._loop.stop(for_good=False)
            self._loop.join()
            raise

    @property
    def id(self) -> str:
        """The ``ID`` that ``jupyter sandbox`` takes. A restart keeps it."""
        return self._box.id

    @property
    def project(self) -> Path | None:
        """The shared folder, which has this path inside too. None if ``project_mode`` is ``none``."""
        return self._box.project

    @property
    def labels(self) -> dict[str, str]:
        return self._box.labels

    def detach(self) -> None:
        """Let the sandbox outlive this handle, its block and this process. The handle goes on working."""
        self._wait(self._box.detach())

    def close(self) -> None:
        """Let the kernel exit, then destroy the sandbox and a temporary project. It may be called twice."""
        self._loop.stop(for_good=True)
        self._loop.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._box._kernel.stays:
            self.close()
        elif not self._loop.is_stopped:
            self._wait(self._box._kernel.leave_block())

    def _wait(self, work: Coroutine[Any, Any, T], errands: _Errands | None = None) -> T:
        waiting: _Errands = errands or queue.SimpleQueue()
        future = self._loop.submit(work)
        try:
            future.add_done_callback(lambda _: waiting.put(None))
            while errand := waiting.get():
                errand()
        except BaseException:
            future.cancel()
            raise
        try:
            return future.result()
        except CancelledError:
            raise SandboxError(CLOSED) from None

    def _stream(
        self, call: Callable[..., Coroutine[Any, Any, T]], **callbacks: Callable[[Any], object] | None
    ) -> T:
        """Callbacks run on the caller's thread: what they print and raise belongs there."""
        errands: _Errands = queue.SimpleQueue()

        def relay(callback: Callable[[Any], object], value: object) -> None:
            errands.put(partial(callback, value))

        relays = {name: partial(relay, each) for name, each in callbacks.items() if each}
        return self._wait(call(**relays), errands)

    def run(
        self,
        code: str,
        *,
        timeout: Duration = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_output: OnOutput = None,
    ) -> Result:
        """Run ``code`` as a cell. Its exceptions, and the limits that it meets, are in the result.

        ``timeout`` stands in for ``cell_timeout``. The callbacks get each piece of text, and each output of
        any kind, as it arrives.
        """
        call = partial(self._box.run, code, timeout=timeout)
        return self._stream(call, on_stdout=on_stdout, on_stderr=on_stderr, on_output=on_output)

    def shell(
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
        call = partial(self._box.shell, command, cwd=cwd, env=env, stdin=stdin, timeout=timeout)
        return self._stream(call, on_stdout=on_stdout, on_stderr=on_stderr)

    def spawn(
        self,
        command: Command,
        *,
        cwd: PathName | None = None,
        env: Variables = None,
        stdin: bytes | str | None = None,
        max_output: Size = "1MiB",
    ) -> Process:
        """Start ``command`` as ``shell`` would, and return at once. Its latest ``max_output`` is kept."""
        spawning = self._box.spawn(command, cwd=cwd, env=env, stdin=stdin, max_output=max_output)
        return Process(self._wait(spawning), self._wait)

    def processes(self) -> list[Process]:
        """What any caller has spawned here, oldest first. Each reads from the start of what is kept."""
        return [Process(each, self._wait) for each in self._wait(self._box.processes())]

    def process(self, id: str) -> Process:
        """One of ``processes``, by its ``id``."""
        return Process(self._wait(self._box.process(id)), self._wait)

    def result(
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
        call = partial(self._box.result, cell)
        return self._stream(call, on_stdout=on_stdout, on_stderr=on_stderr, on_output=on_output)

    def interrupt(self) -> None:
        """Stop the call that is running, as a timeout would. Its error is ``KeyboardInterrupt``."""
        self._wait(self._box.interrupt())

    def read_file(self, path: PathName, *, max_size: Size = "1GiB") -> bytes:
        """A file as the sandbox sees it. A relative path starts at the project. Raises ``OSError``."""
        return self._wait(self._box.read_file(path, max_size=max_size))

    def write_file(self, path: PathName, data: bytes | str) -> None:
        """Make or replace a file, and its folders, with the sandbox's rights. Text is written as UTF-8."""
        self._wait(self._box.write_file(path, data))

    def upload(self, source: Place, path: PathName, *, timeout: Duration = None) -> Transfer:
        """Copy a file or a folder of the host's, or the rest of an open binary file, to ``path``."""
        return self._wait(self._box.upload(source, path, timeout=timeout))

    def download(
        self, path: PathName, destination: Place, *, max_size: Size = "10GiB", timeout: Duration = None
    ) -> Transfer:
        """Copy a file or a folder to ``destination``, whole or not at all; or a file into an open one."""
        return self._wait(self._box.download(path, destination, max_size=max_size, timeout=timeout))

    def list_files(self, path: PathName = ".") -> list[FileInfo]:
        """One folder's entries, by name."""
        return self._wait(self._box.list_files(path))

    # These six need no loop, and so go on working once the sandbox is closed.

    def diff(self, cell: int = 1, *, only: bool = False) -> list[Change]:
        """How the project differs from before ``cell``. With ``only``, what that one cell did."""
        return self._box._kernel.history.diff(cell, only)

    def undo(self, cell: int = 1, *, force: bool = False) -> UndoResult:
        """Put the project back as it was before ``cell``. ``force`` overwrites changes from outside."""
        return self._box._kernel.history.undo(cell, False, force)

    def redo(self, *, force: bool = False) -> UndoResult:
        """Take back the last undo."""
        return self._box._kernel.history.undo(1, True, force)

    def patch(self, paths: Paths = None) -> str:
        """What ``diff`` lists, or the part at ``paths``, as text for ``git apply``."""
        return self._box._kernel.history.patch(paths)

    def apply(self, paths: Paths = None, *, force: bool = False) -> UndoResult:
        """Put the staged changes, or those at ``paths``, into the project. ``undo`` takes that back."""
        return self._box._kernel.history.apply(paths, force)

    def discard(self) -> UndoResult:
        """Drop all staged changes for good."""
        return self._box._kernel.history.discard()

    def checkpoint(self, label: str | None = None) -> Checkpoint:
        """Save the variables, processes and files. Open network connections are closed."""
        return self._wait(self._box.checkpoint(label))

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return self._wait(self._box.checkpoints())

    def remove_checkpoint(self, point: Checkpoint | str) -> None:
        """By itself, its id or its label."""
        self._wait(self._box.remove_checkpoint(point))

    def rewind(self, to: Checkpoint | str | int, *, force: bool = False) -> UndoResult:
        """Go back to a checkpoint, or to before a cell. A sandbox that was lost is first restarted."""
        return self._wait(self._box.rewind(to, force=force))

    def pause(self) -> None:
        """Save the sandbox to disk, and free its memory and processes. The next call resumes it."""
        self._wait(self._box.pause())

    def fork(self, point: Checkpoint | str | int | None = None, *, labels: Labels = None) -> Self:
        """A new sandbox that starts as this one is now, or was at ``point``. Its project is staged."""
        handle, box = (
            type(self).__new__(type(self)),
            AsyncSandbox(on_ask=self._box._kernel.on_ask, labels=labels),
        )
        handle._open(box, box._kernel.start(self._wait(self._box._plan_fork(point, box))))
        return handle

    def forward(self, port: int) -> Forward:
        """Open a port that ``ports`` covers, for HTTP and WebSockets. A restart closes it."""
        return self._wait(self._box.forward(port))

    def unforward(self, port: int) -> None:
        """Close an open port, with its connections."""
        self._wait(self._box.unforward(port))

    def ports(self) -> list[Port]:
        """The ports that something in the sandbox listens on, and those that are open."""
        return self._wait(self._box.ports())

    def allow(self, host: str) -> None:
        """Add a rule as in ``allow_hosts``, within the administrator's ceiling. A restart keeps it."""
        self._wait(self._box.allow(host))

    def revoke(self, host: str) -> None:
        """Take a host away, and close the connections to it. A restart does not give it back."""
        self._wait(self._box.revoke(host))

    def new_task(self) -> None:
        """Begin a new task, with all of ``task_timeout`` before it."""
        self._wait(self._box.new_task())

    def restart(self, *, keep_clocks: bool = False) -> None:
        """Go on in a fresh sandbox, with the same files and no variables. A running call is lost.

        Give ``keep_clocks`` where a model asks for the restart. The task and the lifetime then run on, and a
        sandbox that has expired or that someone has killed stays ended.
        """
        self._wait(self._box.restart(keep_clocks=keep_clocks))


def _threaded(on_ask: OnAsk) -> OnAsk:
    return on_a_thread(on_ask) if callable(on_ask) else on_ask
