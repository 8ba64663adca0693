"""The one request-and-reply class, for both ends of every conversation in ``protocol``."""

import asyncio
import logging
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast, get_args

from ..errors import Code, GuestFault, SandboxError
from ..protocol.base import Command, Done, Failed, Message, R, Request, reply_type
from .framing import MAX_MESSAGE, BadMessage, decode, encode, take_frame

M = TypeVar("M")
Q = TypeVar("Q")

_MAX_DESCRIPTORS = 16  # In one message.
_MAX_UNANSWERED = 4096  # On an event loop sending never waits, so this bounds what a deaf peer costs.
_MAX_ERROR = 2000  # Characters that are kept of a peer's error.
UPGRADED = (
    "If jupyter-sandbox was upgraded while it ran, restart Jupyter or your program, and run "
    "`jupyter sandbox stop` to end the old sandboxes."
)

_log = logging.getLogger(__name__)


class LinkClosed(Exception):
    """The peer has gone."""


class Link(Generic[M]):
    """One end of a connection to the process called ``name``.

    ``accepts`` is the union ``M`` of the messages that the peer may send, apart from replies. A link blocks
    until ``watch`` hands it to the event loop. An untrusted peer gets a lower ``max_size`` and no
    ``descriptors``, because even closing one of its descriptors could block.
    """

    def __init__(
        self,
        connection: socket.socket,
        name: str,
        accepts: object = None,
        *,
        max_size: int = MAX_MESSAGE,
        descriptors: bool = True,
    ) -> None:
        self.socket = connection
        self.name = name
        kinds: tuple[Any, ...] = get_args(accepts) or ((accepts,) if accepts else ())
        self._kinds: dict[str, type[Message]] = {kind.__struct_config__.tag: kind for kind in kinds}
        self._max_size = max_size
        self._max_descriptors = _MAX_DESCRIPTORS if descriptors else 0
        self._received, self._unsent = bytearray(), bytearray()
        self._descriptors: list[int] = []
        self._unanswered: deque[tuple[type[Done], asyncio.Future[Any] | None]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_end: Callable[[SandboxError], None] = lambda _: None
        self._ended: SandboxError | None = None

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self._on_end = lambda _: None
        self._end(self._error(LinkClosed()))

    def send(self, message: Message) -> None:
        """Raises LinkClosed, or BlockingIOError if the socket is non-blocking and full."""
        data, fds = encode(message)
        if self._loop:
            self._unsent += data
            return self._write()
        try:
            sent = socket.send_fds(self.socket, [data], fds) if fds else 0
            if sent < len(data):
                self.socket.sendall(data[sent:])
        except BlockingIOError:
            raise
        except OSError as error:
            raise LinkClosed(str(error)) from error

    def tell(self, message: Message) -> None:
        """Send a message to a peer whose end is noticed in another way, or does not matter."""
        try:
            self.send(message)
        except (LinkClosed, BlockingIOError) as error:
            _log.debug("The %s did not get %s: %s", self.name, type(message).__name__, error)

    def receive(self, timeout: float | None = None) -> M:
        """Wait for one message. Raises TimeoutError after ``timeout`` seconds with no new bytes."""
        while (message := self._take()) is None:
            if not self._fill(timeout):
                raise TimeoutError
        return cast(M, message)

    def ready(self) -> Iterator[M]:
        """Yield the messages that have arrived, without waiting."""
        yield from cast(Iterator[M], iter(self._take, None))
        self._fill(0)
        yield from cast(Iterator[M], iter(self._take, None))

    async def readable(self, timeout: float | None = None) -> None:
        """Wait until ``ready`` may have something, on a link that no event loop keeps watching."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        fd = os.dup(self.fileno())  # A loop takes one reader for each descriptor, and callers may overlap.
        loop.add_reader(fd, ready.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await ready.wait()
        finally:
            loop.remove_reader(fd)
            os.close(fd)

    def answer(self, request: Q, handle: Callable[[Q], Done]) -> None:
        """Send what ``handle`` returns, or its error. The reply's descriptors are closed on this side."""
        try:
            reply: Done | Failed = handle(request)
        except (SandboxError, OSError) as error:
            reply = Failed.of(error)
            _log.debug("%s from the %s ended with %s.", type(request).__name__, self.name, reply.code)
        try:
            self.send(reply)
        finally:
            for fd in getattr(reply, "fds", ()):
                os.close(fd)

    # Blocking requests

    def call(self, request: Request[R], timeout: float) -> R:
        """Send a request and wait for its reply. Every failure is a SandboxError with a code."""
        self.tell(request)  # If the peer has hung up, it may have said why first.
        return self.reply_to(request, timeout)

    def reply_to(self, request: Request[R], timeout: float) -> R:
        """The second half of ``call``, for a caller that has several peers work at once."""
        self._unanswered.append((reply_type(type(request)), None))
        try:
            reply = self.receive(timeout)
        except (LinkClosed, BadMessage, TimeoutError) as error:
            raise self._error(error, timeout) from error
        if isinstance(reply, Failed):
            raise SandboxError(reply.text, code=reply.code)
        return cast(R, reply)

    # Requests on an event loop

    def watch(self, on_message: Callable[[M], None], on_end: Callable[[SandboxError], None]) -> None:
        """From now on nothing blocks. ``on_end`` is called once with the cause, unless ``close`` is first."""
        self._loop, self._on_end = asyncio.get_running_loop(), on_end
        self.socket.setblocking(False)
        self._loop.add_reader(self.fileno(), self._read, on_message)

    def request(self, request: Request[R]) -> asyncio.Future[R]:
        """Send a request now. Its reply may be awaited, or ignored."""
        reply: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda done: done.cancelled() or done.exception())
        if len(self._unanswered) >= _MAX_UNANSWERED:
            self._end(GuestFault(f"The {self.name} does not answer.", code=Code.TIMEOUT))
        if self._ended:
            reply.set_exception(self._ended)
        else:
            self._unanswered.append((reply_type(type(request)), reply))
            self.send(request)
        return reply

    async def ask(self, request: Request[R], timeout: float) -> R:
        return await self.within(timeout, self.request(request))

    async def within(self, timeout: float, reply: asyncio.Future[R]) -> R:
        try:
            async with asyncio.timeout(timeout):
                return await reply
        except TimeoutError as error:
            raise self._error(error, timeout) from None

    def _write(self) -> None:
        if not self._loop or self._ended:
            return self._unsent.clear()
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # Reading finds the end, after the peer's last messages.
        if self._unsent:
            self._loop.add_writer(self.fileno(), self._write)
        else:
            self._loop.remove_writer(self.fileno())

    def _read(self, on_message: Callable[[M], None]) -> None:
        try:
            for message in self.ready():
                on_message(message)
                if self._ended:
                    return
        except LinkClosed as error:
            self._end(self._error(error))
        except BadMessage as error:
            self._end(GuestFault(f"The {self.name} sent {error}.", code=Code.PROTOCOL))

    # Both

    def _fill(self, timeout: float | None) -> bool:
        if self._ended:
            raise LinkClosed("the link is closed")
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        if not poller.poll(None if timeout is None else timeout * 1000):
            return False
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, self._max_descriptors)
        except OSError as error:
            raise LinkClosed(str(error)) from error
        for fd in fds:
            os.set_inheritable(fd, False)
        self._descriptors += fds
        if len(self._descriptors) > 2 * _MAX_DESCRIPTORS:
            raise BadMessage("too many descriptors")
        if not data:
            raise LinkClosed("the peer closed the link")
        self._received += data
        return True

    def _take(self) -> Message | None:
        """The next message for the caller. Replies that a future waits for go to that future."""
        while (fields := take_frame(self._received, self._max_size)) is not None:
            tag = str(fields.get("op") or fields.get("event"))
            if not (self._unanswered and tag in ("done", "failed")):
                return self._decode(fields, tag)
            kind, future = self._unanswered[0]
            reply = decode(fields, kind if tag == "done" else Failed, self._descriptors)
            self._unanswered.popleft()
            if future is None:
                return reply
            if future.done():  # Its caller has stopped waiting.
                continue
            if isinstance(reply, Failed):
                code = reply.code if self._max_descriptors else None  # An untrusted peer picks no code.
                future.set_exception(SandboxError(reply.text[:_MAX_ERROR], code=code))
            else:
                future.set_result(reply)
        return None

    def _decode(self, fields: dict[str, Any], tag: str) -> Message:
        try:
            return decode(fields, self._kinds.get(tag), self._descriptors)
        except BadMessage as error:
            if any(issubclass(kind, Command) for kind in self._kinds.values()):
                self.tell(Failed(f"The request was not understood: it is {error}. {UPGRADED}", Code.PROTOCOL))
            raise

    def _error(self, cause: Exception, timeout: float = 0) -> SandboxError:
        if isinstance(cause, TimeoutError):
            return SandboxError(f"The {self.name} did not answer within {timeout:g} s.", code=Code.TIMEOUT)
        if isinstance(cause, BadMessage):
            return SandboxError(f"The {self.name} sent {cause}. {UPGRADED}", code=Code.PROTOCOL)
        return SandboxError(f"The {self.name} has ended.", code=Code.GONE)

    def _end(self, cause: SandboxError) -> None:
        if self._ended:
            return
        self._ended = cause
        if self._loop:
            self._loop.remove_reader(self.fileno())
            self._loop.remove_writer(self.fileno())
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
        while self._unanswered:
            if (future := self._unanswered.popleft()[1]) and not future.done():
                future.set_exception(cause)
        self._on_end(cause)
