"""Routes requests to the kernel and its messages back, and replies in its place when the kernel cannot."""

import asyncio
import socket
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Protocol

from ...errors import GuestFault
from ...policy import Policy
from ...sanitize import GuestMessage, Place
from .clients import Clients
from .kernel import CHANNELS, Kernel
from .messages import Message, Signer
from .output import OutputGuard
from .requests import COMMS, Request, Stop

_REMEMBERED = 4096  # Finished requests that late output can still name as its parent.
_REPLY_LAG = 1.0  # Seconds that a reply may trail its `idle`, which travels on another stream.
_MAX_PENDING_NOTES = 20
_MAX_COMMS, _MAX_COMM_ID = 20_000, 100
_RESUMING = ("continue", "next", "stepIn", "stepOut", "disconnect")


class Overseer(Protocol):
    """What the gate needs of the warden."""

    async def admit(self, request: Request) -> Stop | None:
        """Wait until there is a kernel to take ``request``, or return why there will be none."""

    def refusal(self, request: Request) -> Stop | None:
        """Why ``request`` may not start now, if it may not."""

    async def begin(self, request: Request) -> None:
        """``request`` is about to reach the kernel."""

    async def finish(self, request: Request) -> None:
        """The kernel has finished ``request``. The client is told only after this returns."""

    def record(self, type: str, fields: dict[str, Any]) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run ``work``. If it raises, the sandbox ends."""


class ChannelsGate:
    def __init__(
        self, overseer: Overseer, kernel: Kernel, policy: Policy, signer: Signer, place: Place | None
    ) -> None:
        self.running: dict[Request, asyncio.Event] = {}  # The event is set when the request is over.
        self.shutdown = asyncio.Event()  # A client has asked the kernel to shut down.
        self.failure: str | None = None  # The text of ``fail`` that no cell has shown yet.
        self.on_held: Callable[[object], None] = lambda number: None  # The kernel holds its output back.
        self.requests = 0  # How many that may run code have come.
        self.comms: dict[str, None] = {}  # Those that the guest has opened, and nobody has closed.
        self.count = 0  # The last execution count.
        self.is_debugging = False
        self._overseer = overseer
        self._kernel = kernel
        self._clients = Clients(signer, self._from_client)
        self._output = OutputGuard(policy, overseer.record, self.note, place)
        self._lanes: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queued: set[Request] = set()
        self._sent: OrderedDict[str, Request] = OrderedDict()
        self._serving: set[asyncio.Task[None]] = set()
        self._notes: list[str] = []
        self._info: dict[str, Any] = {}
        self._ended: Stop | None = None

    async def open(
        self, listeners: list[socket.socket], info: Message, banner: str
    ) -> list[asyncio.Task[None]]:
        """Start to serve. Returns the tasks that read the guest, each of which ends with its channel."""
        self._banner = banner
        self._info = self._with_banner((await self._output.sanitize(info))[0].content)
        await self._clients.listen(listeners)
        return self.attach(self._kernel)

    def attach(self, kernel: Kernel) -> list[asyncio.Task[None]]:
        """Go on with new channels, after a checkpoint was taken or restored."""
        self._kernel = kernel
        return [self._overseer.spawn(self._read(kernel, channel)) for channel in CHANNELS]

    @property
    def is_quiet(self) -> bool:
        return not (self.running or self._queued)

    async def end(self, stop: Stop) -> None:
        """Answer all pending and future requests with ``stop``. Call this once the kernel is gone."""
        self._ended = stop.afterwards()
        self._kernel.close()
        for request, over in self.running.items():
            if not over.is_set() or request.stop:
                request.stop = stop
            over.set()
        if self._serving:
            await asyncio.wait(self._serving)

    async def close(self, patience: float) -> None:
        await self._clients.close(patience)

    def note(self, text: str) -> None:
        """Show one line in the running cell, or else in the next one."""
        if text not in self._notes and len(self._notes) < _MAX_PENDING_NOTES:
            self._notes.append(text)
        if shown := [each for each in self.running if each.shows_output and each.busy]:
            self._show_notes(shown[-1])

    def fail(self, text: str) -> None:
        """Make the running cell, or else the next one, fail with ``text`` once it has finished."""
        if not any(each.shows_output for each in self.running):
            text = f"This happened between two cells: {text}"
        if self.failure:
            self.note(text)
        self.failure = self.failure or text

    def apply_failure(self, request: Request) -> None:
        """Give a finished cell the error of ``fail``. A cell that has an error already gets a note."""
        if self.failure and request.shows_output:
            text, self.failure = self.failure, None
            if not request.stop and request.reply and request.reply.content.get("status") == "ok":
                request.stop = Stop("FileChangeRefused", text)
            else:
                self.note(text)

    def interrupted(self) -> None:
        """Mark every request as no longer waiting for input, because an interrupt ends that wait."""
        for request in self.running:
            request.waiting = False

    # From the clients

    def _from_client(self, channel: str, sender: bytes, message: Message) -> None:
        if channel == "stdin":
            asked = [each for each in self.running if each.waiting and each.sender == sender]
            if message.type == "input_reply" and not self._ended:
                for request in asked:
                    request.waiting = False
                self._overseer.spawn(self._send(channel, message))
        elif message.type.endswith("_request") or message.type in COMMS:
            request = Request(channel, sender, message)
            self.requests += request.executes or request.is_comm
            self._queued.add(request)
            self._start(self._serve(request))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._overseer.spawn(work)
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _send(self, channel: str, message: Message) -> None:
        self._output.observe(message)
        # The gate holds the queue and aborts it after an error, so the kernel must not do so too.
        overrides = {"stop_on_error": False} if message.type == "execute_request" else {}
        sent = Message(
            message.header, message.parent, message.metadata, message.content | overrides, message.buffers
        )
        self._kernel.send(channel, sent)

    async def _serve(self, request: Request) -> None:
        # The kernel takes comms while a cell awaits, and a control request must never wait for another.
        if request.is_comm or request.channel == "control":
            return await self._run(request)
        async with self._lanes[request.lane]:
            await self._run(request)

    async def _run(self, request: Request) -> None:
        unavailable = await self._overseer.admit(request)
        self._queued.discard(request)
        self._track_client_message(request.message)
        request.stop = self._ended or unavailable or self._overseer.refusal(request)
        if request.aborted or request.stop:
            return self._conclude(request)
        over = asyncio.Event()
        # A comm gets no reply and not always a status, so it counts as running only once the kernel is busy.
        if not request.is_comm:
            self.running[request] = over
        # Clients send a comm for each output that an Output widget captures. Those comms must not reset the
        # allowance of the running cell.
        if request.executes or (request.is_comm and not any(each.executes for each in self.running)):
            self._output.renew()
        await self._overseer.begin(request)
        if self._ended or request.stop:
            request.stop = self._ended or request.stop
            over.set()
        else:
            await self._send(request.channel, self._remember(request))
        if not request.is_comm:
            await self._await_completion(request)

    async def _await_completion(self, request: Request) -> None:
        await self.running[request].wait()
        await self._overseer.finish(request)
        del self.running[request]
        self._conclude(request)

    def _track_client_message(self, message: Message) -> None:
        if message.type == "shutdown_request":
            self.shutdown.set()
        elif message.type == "interrupt_request":
            self.interrupted()
        elif message.type == "comm_close":
            self._track_comm(message.type, message.content)
        elif message.type == "debug_request":
            command = message.content.get("command")
            self.is_debugging = command == "attach" or (self.is_debugging and command != "disconnect")
            if command in _RESUMING:
                self._pause(False)

    def _track_comm(self, msg_type: str, content: dict[str, Any]) -> None:
        comm_id = str(content.get("comm_id"))[:_MAX_COMM_ID]
        if msg_type == "comm_close":
            self.comms.pop(comm_id, None)
        elif len(self.comms) < _MAX_COMMS:
            self.comms[comm_id] = None

    def _pause(self, paused: bool) -> None:
        for request in self.running:
            if request.channel == "shell":
                request.waiting = paused

    def _remember(self, request: Request) -> Message:
        """Returns its message for the kernel, with an id that no other unfinished request has.

        Two connections of one session repeat each other's ids. Jupyter opens such a pair to a Kernel Gateway.
        """
        message = request.message
        if (earlier := self._sent.get(message.id)) and (earlier in self.running or not earlier.idle):
            message = replace(message, header=message.header | {"msg_id": str(uuid.uuid4())})
        self._sent[message.id] = request
        self._forget_old()
        return message

    def _forget_old(self) -> None:
        while len(self._sent) > _REMEMBERED:
            name, request = self._sent.popitem(last=False)
            if request in self.running:
                self._sent[name] = request
                return

    # From the guest

    async def _read(self, kernel: Kernel, channel: str) -> None:
        async for message in kernel.messages(channel):
            parent = message.parent.get("msg_id")
            request = self._sent.get(parent) if isinstance(parent, str) else None
            if self._ended:
                return
            if channel == "iopub":
                await self._published(message, request)
            elif request and channel == "stdin":
                await self._prompted(message, request)
            elif request and request.expects(channel, message):
                await self._replied(message, request)

    async def _published(self, message: Message, request: Request | None) -> None:
        if message.type == "status":
            return self._status(message.content.get("execution_state"), request) if request else None
        if message.type == "sandbox_held":
            return self.on_held(message.content.get("number"))
        if message.type == "iopub_welcome":
            return
        if message.type == "debug_event" and self.is_debugging:
            if (event := message.content.get("event")) in ("stopped", "continued"):
                self._pause(event == "stopped")
        elif message.type == "execute_input" and isinstance(
            count := message.content.get("execution_count"), int
        ):
            self.count = count
        passed, cut_reason = self._output.limit(message)
        if passed:
            for each in await self._output.sanitize(passed):
                if each.msg_type in ("comm_open", "comm_close"):
                    self._track_comm(each.msg_type, each.content)
                if request and request.stop and request in self.running and each.msg_type == "error":
                    # _conclude publishes the limit's error in place of this one.
                    request.traceback = each.content.get("traceback", [])
                else:
                    self._clients.publish(self._rebuilt(each, request))
        if cut_reason:
            self._output.report_cut(cut_reason)
        if message.type == "execute_input" and request and request.shows_output:
            self._show_notes(request)

    def _status(self, state: object, request: Request) -> None:
        if state == "busy" and not request.busy:
            self._announce(request)
            if request.is_comm:
                self.running[request] = asyncio.Event()
                self._start(self._await_completion(request))
        elif state == "idle" and request in self.running and not request.idle:
            request.idle = True
            if request.reply or request.is_comm:
                self.running[request].set()
            else:  # A handler that fails sends no reply.
                asyncio.get_running_loop().call_later(_REPLY_LAG, self.running[request].set)

    async def _prompted(self, message: Message, request: Request) -> None:
        allowed = request.is_comm or request.message.content.get("allow_stdin")
        if message.type == "input_request" and allowed and request in self.running and not request.waiting:
            request.waiting = True
            for each in await self._output.sanitize(message):
                self._clients.send("stdin", request.sender, self._rebuilt(each, request, routed=True))

    async def _replied(self, message: Message, request: Request) -> None:
        if message.cut:
            raise GuestFault(f"The kernel's {message.type} is too large.")
        reply, *outputs = await self._output.sanitize(message)
        request.reply = self._rebuilt(reply, request, routed=True)
        if outputs and request.shows_output and self._output.admits(message.size):
            request.last_outputs = [self._rebuilt(each, request) for each in outputs]
        if message.type == "kernel_info_reply":
            request.reply.content = self._with_banner(request.reply.content)
        # A cell's reply waits for the gates, so that its notes and records are complete by then.
        if not (request.stop or request.executes) or request not in self.running:
            self._answer(request)
        if request.idle and request in self.running:
            self.running[request].set()

    def _with_banner(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {"banner": f"{self._banner}\n{info.get('banner', '')}"}

    def _rebuilt(self, given: GuestMessage, request: Request | None, routed: bool = False) -> Message:
        message = self._clients.compose(
            given.msg_type, given.content, request.message.header if request else {}
        )
        message.metadata, message.buffers = given.metadata, given.buffers
        message.routing = request.message.routing if request and routed else []
        return message

    # Messages that the gate sends on the kernel's behalf

    def _publish(self, request: Request, msg_type: str, **content: Any) -> None:
        self._clients.publish(self._clients.compose(msg_type, content, request.message.header))

    def _announce(self, request: Request) -> None:
        if not request.busy:
            request.busy = True
            self._publish(request, "status", execution_state="busy")

    def _show_notes(self, request: Request) -> None:
        if self._notes:
            text = "".join(f"[sandbox] {_printable(note)}\n" for note in self._notes)
            self._notes.clear()
            self._publish(request, "stream", name="stderr", text=text)

    def _answer(self, request: Request, content: dict[str, Any] | None = None) -> None:
        if content is not None:
            request.reply = self._clients.compose(request.reply_type, content, request.message.header)
            request.reply.routing = request.message.routing
        if request.reply and not request.answered and not request.is_comm:
            request.answered = True
            self._clients.send(request.channel, request.sender, request.reply)
            request.reply = Message(
                request.reply.header, content={"status": request.reply.content.get("status")}
            )

    def _conclude(self, request: Request) -> None:
        self._announce(request)
        while request.last_outputs:
            self._clients.publish(request.last_outputs.pop(0))
        stop, content = request.stop, request.message.content
        if request.aborted:
            self._answer(request, {"status": "aborted"})
        elif stop and request.message.type == "kernel_info_request":
            self._answer(request, self._info)
        elif stop and request.message.type == "shutdown_request":
            self._answer(request, {"status": "ok", "restart": bool(content.get("restart"))})
        elif stop:
            traceback = [*request.traceback[:-1], f"\x1b[31m{stop.name}\x1b[0m: {_printable(stop.text)}"]
            error = {"ename": stop.name, "evalue": _printable(stop.text), "traceback": traceback}
            if request.shows_output:
                self._show_notes(request)
            if request.executes or request.is_comm:
                self._publish(request, "error", **error)
            count = {"execution_count": self.count} if request.executes else {}
            self._answer(request, {"status": "error", **count, **error})
        else:
            self._answer(request)
        self._publish(request, "status", execution_state="idle")
        failed = request.executes and request.reply and request.reply.content.get("status") == "error"
        if failed and not content.get("silent"):
            asked = content.get("stop_on_error", True)
            for queued in self._queued:
                if queued.executes and queued.lane == request.lane:
                    queued.aborted |= bool(asked or (stop and stop.name == "TaskTimeout"))
        # Late output needs only the header of a finished request, so the rest is freed.
        request.message = Message(request.message.header, routing=request.message.routing)
        request.traceback = []


def _printable(text: str) -> str:
    """Escape and shorten ``text``, because notes and errors quote names that the guest chose."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:2000])
