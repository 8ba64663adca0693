"""The gate's process: it answers the warden, and accepts the guest's requests."""

import asyncio
import logging
import re
import resource
import socket
from collections.abc import Coroutine
from contextlib import suppress
from itertools import count
from typing import Any, assert_never

import msgspec

from ...errors import SandboxError
from ...ipc.link import Link, LinkClosed
from ...policy import remedy
from ...policy.hosts import HOST_LOOPBACK, Host, normalise, parse_rule
from ...protocol.base import Done, Failed
from ...protocol.checkpoints import NetworkTables
from ...protocol.gates import (
    AllowedHosts,
    AttachNetwork,
    Cell,
    ChangeRule,
    ClaimNetwork,
    Close,
    NetworkClaimed,
    SaveNetwork,
    Settle,
    ToNetworkGate,
)
from ...system import logs
from . import wire
from .asking import Asking
from .claim import Claim
from .connection import Connection
from .dialer import is_listening
from .journal import Journal
from .localhost import LocalRefusals
from .mask import Mask
from .rules import DEFAULT, Denied, Destination
from .secrets import replacements
from .streams import SocketStream, together

MAX_CONNECTIONS = 256  # With the buffers of streams.py and exchange.py, this bounds the gate's memory.
MAX_STREAMS = MAX_CONNECTIONS + 64  # Whatever they are for. Further ones wait to be accepted.
REQUEST = 10  # Seconds from a dial to its request.
_REPORT = 30  # Seconds between the records of a connection that keeps moving bytes.
_APPLIED = 5  # Seconds that a change of the rules waits for the guest. It holds on the host regardless.
_MAX_PROBES = 16  # Loopback ports that one lookup reports on.
_NO_UDP = "No setting changes that. To test a host, connect to one of its ports."
_PROTOCOLS = {1: "icmp", 17: "udp", 58: "icmp"}


_log = logging.getLogger(__name__)


def run(warden: socket.socket) -> None:
    """Serve one sandbox until the warden sends ``Close`` or hangs up."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Not asyncio.run(), which at the end waits for the threads of lookups that hang.
    asyncio.new_event_loop().run_until_complete(_Gate(Link(warden, "warden", ToNetworkGate)).serve())


class _Gate:
    def __init__(self, link: Link[ToNetworkGate]) -> None:
        self._link = link
        self._journal = Journal(link)
        self._asking = Asking(link)
        self._refusals = LocalRefusals(self._journal)
        self._claim: Claim | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._room = asyncio.Semaphore(MAX_STREAMS)
        self._numbers = count(1)
        self._connections: dict[Connection, None] = {}  # Oldest first.
        self._claimed = asyncio.Event()
        self._changed = asyncio.Condition()
        self._applied: int | None = None  # The generation that the guest has in force.
        self._advice: list[str] = []

    async def serve(self) -> None:
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._link, readable.set)
        try:
            while await readable.wait():
                readable.clear()
                for request in self._link.ready():
                    try:
                        self._link.send(await self._handle(request))
                    except SandboxError as error:
                        self._link.send(Failed.of(error))
                    if isinstance(request, Close):
                        return
        except LinkClosed:
            await self._stop()

    async def _handle(self, request: ToNetworkGate) -> Done:
        match request:
            case AttachNetwork():
                self._spawn(self._accept(socket.socket(fileno=request.fds[0])))
            case ClaimNetwork():
                return self._take(request)
            case Cell():
                self._report()
                if request.cell is not None:
                    self._journal.next_cell()
                    self._refusals.next_cell()
                    while self._advice:
                        self._journal.note(self._advice.pop())
            case ChangeRule():
                return await self._change(request)
            case Settle():
                self._asking.settle(request)
            case SaveNetwork():
                return self._claim.tables() if self._claim else NetworkTables()
            case Close():
                await self._stop()
            case _:
                assert_never(request)
        return Done()

    def _take(self, request: ClaimNetwork) -> NetworkClaimed:
        if self._claim:
            raise SandboxError("The network gate is claimed already.")
        logs.serve_kernel(request.id, request.debug)
        request.remedies.use()
        claim = Claim(request)
        values = [secret.value.decode(errors="replace") for secret in claim.secrets]
        reply = NetworkClaimed(claim.variables(), claim.for_guest(), values)
        self._journal.kernel, self._journal.rules = request.id[:8], claim.rules
        self._journal.mask = Mask(replacements(claim.secrets))
        if any(rule.target == "localhost" for rule in claim.rules.allowed):
            rules = [
                re.sub(r"(^| )localhost(?=$|[:/])", rf"\1{HOST_LOOPBACK}", str(each))
                for each in claim.rules.allowed
            ]
            self._advice.append(
                f"localhost is the sandbox itself. Its name for the host is {HOST_LOOPBACK}."
                f" {remedy('allow_hosts', rules)}"
            )
        self._asking.is_on = request.policy.unlisted_hosts == "ask"
        self._claim = claim
        self._claimed.set()
        self._spawn(self._keep_reporting())
        _log.debug("Serving %d rules and %d secrets.", len(claim.rules.allowed), len(values))
        return reply

    async def _change(self, request: ChangeRule) -> AllowedHosts:
        if not (claim := self._claim):
            raise SandboxError("The network gate is not claimed yet.")
        if request.action == "allow":
            claim.set_allowed(claim.rules.with_rule(parse_rule(request.host)))
        elif request.exact and (rule := parse_rule(request.host, broad=True)) in claim.rules.allowed:
            claim.set_allowed([each for each in claim.rules.allowed if each != rule])
        else:
            claim.set_allowed(claim.rules.without_rule(parse_rule(request.host, broad=True)))
        for connection in self._connections:
            connection.review()
        self._asking.review(claim.rules)
        self._journal.next_cell()
        async with self._changed:
            self._changed.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(_APPLIED):
                    await self._changed.wait_for(lambda: self._applied in (None, claim.generation))
        return AllowedHosts(list(map(str, claim.rules.allowed)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(task.exception(), LinkClosed):
            task.result()  # A bug of ours ends only its connection. Raising has the loop log it.

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _report(self) -> None:
        for connection in self._connections:
            connection.report()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT)
            self._report()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            await self._claimed.wait()
            while await self._room.acquire():
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # Out of descriptors, for now.
                    self._room.release()
                    await asyncio.sleep(0.1)
                else:
                    self._spawn(self._attend(SocketStream(accepted)))

    async def _attend(self, stream: SocketStream) -> None:
        claim = self._claim
        assert claim is not None
        try:
            async with asyncio.timeout(REQUEST):
                request = await wire.read_request(stream)
            while isinstance(request, wire.Lookup | wire.Packet | wire.Refused):
                await wire.answer(stream, self._answer(claim, request))
                await asyncio.sleep(0)
                request = await wire.read_request(stream)
            if isinstance(request, wire.Connect):
                await self._connect(claim, request, stream)
            else:
                await together(self._watch(claim, request, stream), stream.read(), first=True)
        except wire.Malformed as error:
            self._journal.record("connect", "", None, "denied", DEFAULT, error=str(error))
        except (OSError, EOFError) as error:
            _log.debug("A stream from the guest ended with %s.", type(error).__name__)
        finally:
            stream.close()
            self._room.release()

    async def _watch(self, claim: Claim, request: wire.Watch, stream: SocketStream) -> None:
        async with self._changed:
            self._applied = request.generation
            self._changed.notify_all()
            await self._changed.wait_for(lambda: claim.generation != request.generation)
        await wire.answer(stream, msgspec.to_builtins(claim.for_guest()))

    def _answer(self, claim: Claim, request: wire.Lookup | wire.Packet | wire.Refused) -> dict[str, Any]:
        if isinstance(request, wire.Refused):
            self._refusals.explain(claim.rules, request.port)
            return {}
        return self._lookup(claim, request) if isinstance(request, wire.Lookup) else self._packet(request)

    def _lookup(self, claim: Claim, request: wire.Lookup) -> dict[str, Any]:
        try:
            host = _host(request.name)
            rule = self._asking.lookup(claim.rules, host)
        except Denied as denial:
            if request.name == HOST_LOOPBACK and denial.rule == DEFAULT:
                # No query leaves for this name. Blocking the connection instead tells which port is wanted.
                self._journal.record("lookup", HOST_LOOPBACK, None, "allowed", DEFAULT)
                return {"allowed": True, "ports": []}
            self._journal.record("lookup", request.name, None, "denied", denial.rule, error=str(denial))
            if not request.name.endswith(".arpa"):  # Programs try reverse lookups and do without them.
                self._journal.blocked(request.name[:253], denial)
            return {"allowed": False, "ports": []}
        self._journal.record("lookup", host, None, "allowed", rule)
        ports = claim.rules.ports_of(host)[:_MAX_PROBES] if host == HOST_LOOPBACK else []
        return {"allowed": True, "ports": [(port, is_listening(port)) for port in ports]}

    def _packet(self, request: wire.Packet) -> dict[str, Any]:
        protocol, denial = (
            _PROTOCOLS.get(request.protocol, "ip"),
            Denied("only TCP leaves the sandbox", advice=_NO_UDP),
        )
        host, port = request.host[:253], request.port or None
        more = {"protocol": protocol, "sent": 0, "received": 0, "duration": 0, "error": str(denial)}
        self._journal.record("connect", host, port, "denied", DEFAULT, **more)
        self._journal.blocked(f"{protocol.upper()} to {host}", denial)
        return {"allowed": False}

    async def _connect(self, claim: Claim, request: wire.Connect, stream: SocketStream) -> None:
        try:
            to = Destination(_host(request.host), request.port)
            self._make_room()
        except Denied as denial:
            more = {"state": "closed", "sent": 0, "received": 0, "duration": 0, "error": str(denial)}
            self._journal.record("connect", request.host, request.port, "denied", denial.rule, **more)
            self._journal.blocked(f"{request.host[:253]}:{request.port}", denial)
            return
        connection = Connection(next(self._numbers), to, stream, claim, self._journal)
        self._connections[connection] = None
        try:
            await connection.run(self._asking)
        finally:
            self._connections.pop(connection, None)

    def _make_room(self) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            # A program that gave up on a stalled server looks like one that only finished sending.
            spare = next((each for each in self._connections if each.guest.ended), None)
            if spare is None:
                why = f"{MAX_CONNECTIONS} connections are open, which is the limit"
                raise Denied(why, rule="limit", advice="Close some, or have the program open fewer at once.")
            del self._connections[spare]
            spare.cut("the program had closed it, and its place was needed")


def _host(text: str) -> Host:
    try:
        return normalise(text)
    except ValueError as error:
        raise Denied(str(error)) from None
