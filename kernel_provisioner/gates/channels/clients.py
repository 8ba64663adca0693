"""The five endpoints that Jupyter's clients connect to."""

import asyncio
import socket
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from . import replay, zmtp
from .messages import Malformed, Message, Signer

CHANNELS = ("shell", "control", "stdin", "iopub", "hb")
_SOCKET_TYPES = {"iopub": b"XPUB", "hb": b"ROUTER"}
_MAX_PEERS = 512  # Connections of all clients together.
_MAX_BACKLOG = 128 << 20  # Bytes waiting for one client. Past this it misses messages, as with ZeroMQ.
_SLICE = 1 << 20
_MAX_SIGNATURES = 1 << 16  # Signatures remembered to detect replays. Jupyter's sessions keep as many.
_PROTOCOL_VERSION = "5.3"


class _Peer(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, clients: "Clients", channel: str) -> None:
        self._clients = clients
        self._decoder = zmtp.Decoder()
        self.channel = channel
        self.identity: bytes | None = None
        self.subscribed = False
        self.follows: str | None = None  # The request that it has asked to have replayed.
        self._unsent: deque[bytes | memoryview] = deque()
        self._backlog = 0
        self._paused = self._closing = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        if len(self._clients.peers) >= _MAX_PEERS:
            return transport.abort()
        connection = transport.get_extra_info("socket")
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._clients.peers.append(self)
        transport.write(zmtp.hello(_SOCKET_TYPES.get(self.channel, b"ROUTER")))

    def connection_lost(self, exc: Exception | None) -> None:
        if self in self._clients.peers:
            self._clients.peers.remove(self)

    def data_received(self, data: bytes) -> None:
        try:
            arrived = list(self._decoder.feed(data))
        except zmtp.ProtocolError:
            return self.transport.abort()
        if self.identity is None and self._decoder.identity is not None:
            self.identity = self._decoder.identity or uuid.uuid4().bytes
            self._clients.greeted(self)
        for frames in arrived:
            self._clients.received(self, frames)

    def write(self, parts: list[bytes]) -> None:
        if (
            not self.transport.is_closing()
            and self._backlog + self.transport.get_write_buffer_size() < _MAX_BACKLOG
        ):
            pieces = zmtp.encode_in_pieces(parts)
            self._unsent += pieces
            self._backlog += sum(map(len, pieces))
            self._feed()

    def _feed(self) -> None:
        """Write one slice at a time, because the transport copies whatever it cannot send at once."""
        while self._unsent and not self._paused and not self.transport.is_closing():
            piece = self._unsent.popleft()
            if len(piece) > _SLICE:
                self._unsent.appendleft(memoryview(piece)[_SLICE:])
                piece = memoryview(piece)[:_SLICE]
            self._backlog -= len(piece)
            self.transport.write(piece)
        if self._closing and not self._unsent:
            self.transport.close()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._feed)  # The transport is in the midst of a write.

    def close(self) -> None:
        """Close the connection once everything queued has been sent."""
        self._closing = True
        self._feed()


class Clients:
    """Checks what clients send, and signs what they get. ``on_message`` gets (channel, sender, message)."""

    def __init__(self, signer: Signer, on_message: Callable[[str, bytes, Message], None]) -> None:
        self.peers: list[_Peer] = []
        self.version = _PROTOCOL_VERSION
        self._signer = signer
        self._on_message = on_message
        self._servers: list[asyncio.Server] = []
        self._session = str(uuid.uuid4())
        self._count = 0
        self._signatures: OrderedDict[bytes, None] = OrderedDict()
        # An input request whose client is yet to connect.
        self._prompt: tuple[bytes, list[bytes]] | None = None
        self._replays = replay.Replays()

    async def listen(self, listeners: list[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        for channel, listener in zip(CHANNELS, listeners, strict=True):
            self._servers.append(await loop.create_server(partial(_Peer, self, channel), sock=listener))

    async def close(self, patience: float) -> None:
        """Stop listening, and give what is queued up to ``patience`` seconds to leave."""
        for server in self._servers:
            server.close()
        for peer in self.peers:
            peer.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience
        while self.peers and loop.time() < deadline:
            await asyncio.sleep(0.001)

    def compose(self, msg_type: str, content: dict[str, Any], parent: dict[str, Any]) -> Message:
        """Create a message with a new header, so that nothing of the guest's header reaches a client."""
        self._count += 1
        header = {
            "msg_id": f"{self._session}_{self._count}",
            "msg_type": msg_type,
            "username": "sandbox",
            "session": self._session,
            "date": datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z"),
            "version": self.version,
        }
        return Message(header, parent, content=content)

    def publish(self, message: Message) -> None:
        message.routing = [f"kernel.{self._session}.{message.type}".encode()]
        data = self._signer.pack(message)
        for peer in self.peers:
            if peer.subscribed:
                peer.write(data)
        self._keep(message, data)

    def send(self, channel: str, identity: bytes, message: Message) -> None:
        data = self._signer.pack(message)
        self._keep(message, data)
        # The latest connection of an identity takes over from the earlier ones.
        for peer in reversed(self.peers):
            if peer.channel == channel and peer.identity == identity:
                return peer.write(data)
        if channel == "stdin":
            self._prompt = identity, data

    def _keep(self, message: Message, data: list[bytes]) -> None:
        request_id = str(message.parent.get("msg_id"))
        for peer in self.peers:
            if peer.follows == request_id:
                peer.write(data)
        if self._replays.add(message, data):
            return
        if message.type == "execute_reply":
            error = {"ename": "ResultTooLarge", "evalue": "The reply was too large to keep.", "traceback": []}
            instead = self.compose(message.type, {"status": "error", **error}, message.parent)
        else:
            instead = self.compose("stream", {"name": "stderr", "text": replay.CUT}, message.parent)
        self._replays.insert(request_id, self._signer.pack(instead))

    def _replay(self, peer: _Peer, request: Message) -> None:
        kept = self._replays.find(request.content.get("id"))
        peer.follows = kept.id if kept else None
        found = {"id": kept.id, "kind": kept.kind} if kept else {}
        peer.write(self._signer.pack(self.compose(replay.REPLAYING, found, request.header)))
        for data in kept.messages if kept else ():
            peer.write(data)

    def greeted(self, peer: _Peer) -> None:
        if peer.channel == "stdin" and self._prompt and self._prompt[0] == peer.identity:
            peer.write(self._prompt[1])
            self._prompt = None

    def received(self, peer: _Peer, frames: zmtp.Frames) -> None:
        if frames.cut:
            return
        if peer.channel == "hb":
            peer.write(frames.parts)
        elif peer.channel == "iopub":
            if frames.parts[0].startswith(b"\x01"):  # The client's own socket filters by topic.
                peer.subscribed = True
                topic = frames.parts[0][1:]
                welcome = self.compose("iopub_welcome", {"subscription": topic.decode(errors="replace")}, {})
                welcome.routing = [topic]
                peer.write(self._signer.pack(welcome))
        elif (message := self._checked(frames)) and peer.identity:
            if message.type == replay.REPLAY:
                return self._replay(peer, message)
            self._replays.begin(message)
            self._on_message(peer.channel, peer.identity, message)

    def _checked(self, frames: zmtp.Frames) -> Message | None:
        try:
            message = self._signer.unpack(frames)
        except Malformed:
            return None
        if signature := frames.parts[len(message.routing) + 1]:
            if signature in self._signatures:
                return None
            self._signatures[signature] = None
            if len(self._signatures) > _MAX_SIGNATURES:
                self._signatures.popitem(last=False)
        return message
