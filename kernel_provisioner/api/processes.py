"""Background processes. All their state is in the guest, with ``guest/kernel/spawner.py``.

Only ``spawn`` is a cell. Each other method is a question on a stream of its own, and works during a cell.
"""

import asyncio
import base64
import codecs
import errno
import json
import math
import signal as signals
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

import msgspec

from ..errors import Code, SandboxError
from ..protocol.control import OpenStream
from . import arguments, calls
from .arguments import Duration
from .streams import Streams, buffered

T = TypeVar("T")

MAX_KEPT = 64 << 20  # The most that a process's `max_output` can be.
MAX_ANSWER = 96 << 20  # Bytes. This holds that much in base64.
MAX_LISTED = 1 << 16  # Processes in a listing, or pieces of output in one answer.

_NAME = "processes"
_HOLD = 2.0  # Seconds that one question waits in the guest, so that no stream lasts long.
_PATIENCE = 60.0  # Seconds on top of that for the answer.
_TRIES = 3  # A checkpoint cuts each stream. Most questions can be put again.
_DYING = 5.0  # Seconds that `kill` waits for the end.
_PIECE = 1 << 20  # Bytes of input in one question.
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class State(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    command: Annotated[str, msgspec.Meta(max_length=1000)]
    pid: _Count
    exit_code: Annotated[int, msgspec.Meta(ge=-255, le=255)] | None


class Read(State):
    end: _Count
    dropped: _Count
    pieces: Annotated[list[tuple[Literal["o", "e"], bytes]], msgspec.Meta(max_length=MAX_LISTED)]


Listing = Annotated[list[State], msgspec.Meta(max_length=MAX_LISTED)]


class ProcessOutput(str):
    """Both of a process's streams as one text, with each by itself in ``stdout`` and ``stderr``."""

    stdout: str
    stderr: str
    dropped: int  # Bytes that were not read in time. The text and `stderr` then begin with a note.

    @classmethod
    def _of(cls, pieces: list[tuple[str, str]], dropped: int) -> Self:
        if dropped:
            pieces = [("e", f"[sandbox] {dropped:,} bytes of earlier output were not kept.\n"), *pieces]
        output = cls("".join(text for _, text in pieces))
        output.stdout, output.stderr = ("".join(text for of, text in pieces if of == each) for each in "oe")
        output.dropped = dropped
        return output


class UnknownProcess(SandboxError):
    code = Code.NOT_FOUND

    def __init__(self, id: object) -> None:
        super().__init__(
            f"The sandbox has no process {id!r}. A restart or a rewind takes processes away, and one that "
            "has ended is forgotten after many later ones."
        )


async def _ask(streams: Streams, kind: Any, request: dict[str, Any], logged: str = "") -> Any:
    for _ in range(1 if request["op"] == "write" else _TRIES):
        async with streams.room:
            if not (connection := await streams.connect(OpenStream(_NAME, logged))):
                raise UnknownProcess(request.get("id"))
            try:
                async with (
                    buffered(connection, MAX_ANSWER) as (reader, writer),
                    asyncio.timeout(request.get("wait", 0) + _PATIENCE),
                ):
                    writer.write(json.dumps(request).encode() + b"\n")
                    answer = await reader.readuntil(b"\n")
            except asyncio.LimitOverrunError:
                raise calls.BadAnswer from None
            except TimeoutError:
                raise SandboxError("The sandbox does not answer.", code=Code.TIMEOUT) from None
            except (OSError, EOFError):
                continue
        try:
            return calls.value(answer, kind, "")
        except ProcessLookupError:
            raise UnknownProcess(request.get("id")) from None
    raise SandboxError("The stream to the sandbox was cut, so the call may or may not have taken effect.")


async def listed(streams: Streams) -> list["AsyncProcess"]:
    try:
        return [AsyncProcess(streams, each) for each in await _ask(streams, Listing, {"op": "list"})]
    except UnknownProcess:
        return []  # Nothing was ever spawned.


async def found(streams: Streams, id: str) -> "AsyncProcess":
    return AsyncProcess(streams, await _ask(streams, State, {"op": "wait", "id": arguments.text(id, "id")}))


def _holds(timeout: Duration) -> Callable[[], float]:
    """Returns a function that says how long the next question may wait."""
    deadline = time.monotonic() + (math.inf if timeout is None else arguments.seconds(timeout, "timeout"))
    return lambda: min(_HOLD, max(0.0, deadline - time.monotonic()))


class AsyncProcess:
    """A background process. It runs until it ends, is killed, or the sandbox ends or restarts."""

    def __init__(self, streams: Streams, state: State) -> None:
        self.id, self.command, self.pid = state.id, state.command, state.pid
        self._streams = streams
        self._exit_code = state.exit_code
        self._reader, self._read = uuid.uuid4().hex, 0
        self._decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in "oe"}
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()
        self._refreshing: asyncio.Task[object] | None = None

    def __repr__(self) -> str:
        return f"<Process {self.id}: {self.command[:60]!r}, exit_code={self._exit_code}>"

    @property
    def exit_code(self) -> int | None:
        """None while it runs, and negative for a signal. This is the last answer; ``wait(0)`` asks anew.

        Looking at None also asks in the background, so that a loop which sleeps and looks comes to an end.
        """
        if self._exit_code is None and (not self._refreshing or self._refreshing.done()):
            with suppress(RuntimeError):  # No loop is running.
                self._refreshing = asyncio.get_running_loop().create_task(self._refresh())
        return self._exit_code

    async def _refresh(self) -> None:
        with suppress(SandboxError, OSError):
            await self.wait(0)

    async def _ask(self, kind: Any, op: str, logged: str = "", **fields: object) -> Any:
        note = logged and f"process {self.id}: {logged}"
        answer = await _ask(self._streams, kind, {"op": op, "id": self.id, **fields}, note)
        if isinstance(answer, State):
            self._exit_code = answer.exit_code
        return answer

    async def read(self, timeout: Duration = 0) -> ProcessOutput:
        """What it has written since this object last read, waiting up to ``timeout`` for anything."""
        hold = _holds(timeout)
        async with self._reading:
            while True:
                fields = {"reader": self._reader, "from": self._read, "wait": hold()}
                got: Read = await self._ask(Read, "read", "", **fields)
                self._read, ended = got.end, got.exit_code is not None
                pieces = [(str(name), self._decoders[name].decode(data)) for name, data in got.pieces]
                if ended:
                    pieces += [(name, each.decode(b"", True)) for name, each in self._decoders.items()]
                if (output := ProcessOutput._of(pieces, got.dropped)) or ended or not hold():
                    return output

    async def write(self, data: bytes | str, timeout: Duration = 30) -> None:
        """Add to its input. Raises ``BrokenPipeError`` if that is closed, ``TimeoutError`` if full."""
        whole, hold, done = arguments.data(data, "data"), _holds(timeout), 0
        async with self._writing:
            while done < len(whole):
                piece = whole[done : done + _PIECE]
                fields = {"data": base64.b64encode(piece).decode(), "wait": hold()}
                left = await self._ask(_Count, "write", f"input of {len(piece)} bytes", **fields)
                done += max(0, len(piece) - left)
                if left and not hold():
                    raise TimeoutError(
                        errno.ETIMEDOUT, f"The process took only {done:,} of {len(whole):,} bytes in time"
                    )

    async def close_stdin(self) -> None:
        """End its input."""
        async with self._writing:
            await self._ask(State, "close_stdin", "end of input")

    async def wait(self, timeout: Duration = None) -> int | None:
        """Its exit code, or None if it still runs after ``timeout``."""
        hold = _holds(timeout)
        while True:
            state: State = await self._ask(State, "wait", wait=hold())
            if state.exit_code is not None or not hold():
                return state.exit_code

    async def kill(self, signal: int = signals.SIGKILL) -> None:
        """Signal it and its children. With ``SIGKILL``, this returns once it has ended."""
        if isinstance(signal, bool) or not isinstance(signal, int) or not 0 < signal < signals.NSIG:
            raise ValueError(f"signal must be a signal's number, such as signal.SIGTERM, not {signal!r}.")
        wait = _DYING if signal == signals.SIGKILL else 0
        await self._ask(State, "wait", f"signal {int(signal)}", signal=int(signal), wait=wait)


class Waiter(Protocol):
    def __call__(self, work: Coroutine[Any, Any, T]) -> T: ...


class Process:
    """A background process. It runs until it ends, is killed, or the sandbox ends or restarts."""

    def __init__(self, process: AsyncProcess, wait: Waiter) -> None:
        self.id, self.command, self.pid = process.id, process.command, process.pid
        self._process, self._wait = process, wait

    def __repr__(self) -> str:
        return repr(self._process)

    @property
    def exit_code(self) -> int | None:
        """None while it runs, and negative for a signal. If it went with its sandbox, this raises."""
        try:
            return self.wait(0)
        except SandboxError:
            if self._process._exit_code is None:
                raise
            return self._process._exit_code

    def read(self, timeout: Duration = 0) -> ProcessOutput:
        """What it has written since this object last read, waiting up to ``timeout`` for anything."""
        return self._wait(self._process.read(timeout))

    def write(self, data: bytes | str, timeout: Duration = 30) -> None:
        """Add to its input. Raises ``BrokenPipeError`` if that is closed, ``TimeoutError`` if full."""
        self._wait(self._process.write(data, timeout))

    def close_stdin(self) -> None:
        """End its input."""
        self._wait(self._process.close_stdin())

    def wait(self, timeout: Duration = None) -> int | None:
        """Its exit code, or None if it still runs after ``timeout``."""
        return self._wait(self._process.wait(timeout))

    def kill(self, signal: int = signals.SIGKILL) -> None:
        """Signal it and its children. With ``SIGKILL``, this returns once it has ended."""
        self._wait(self._process.kill(signal))
