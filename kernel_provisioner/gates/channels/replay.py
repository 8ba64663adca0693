"""Keeps the messages of the latest cells, for a client that comes after the one that sent them. No I/O.

A client asks for this with ``KEEP`` in a request's metadata. Any client with the key may later send
``REPLAY`` on the shell channel. It gets ``REPLAYING`` there, then what was kept, then the rest as it comes.
"""

from dataclasses import dataclass, field

from .messages import Message

KEEP = "sandbox_keep"  # Its value is a short word, which ``REPLAYING`` gives back as `kind`.
REPLAY, REPLAYING = "sandbox_replay", "sandbox_replaying"

MAX_CELLS = 16
MAX_SIZE = 16 << 20  # Bytes of all cells together. Older cells give way first.
CUT = f"[sandbox] Only the first {MAX_SIZE >> 20} MiB of a call's output are kept for another caller.\n"
_OVERHEAD = 600  # Bytes that Python needs to hold one message.
_MAX_CLOSING = 1 << 20  # Bytes on top of that, so that a cell whose output was cut still has its reply.
_CLOSING = ("status", "execute_reply")


@dataclass
class Kept:
    id: str
    kind: str
    messages: list[list[bytes]] = field(default_factory=list)
    size: int = 0
    cut: bool = False
    replied: bool = False


class Replays:
    def __init__(self) -> None:
        self._cells: dict[str, Kept] = {}
        self._size = 0

    def begin(self, request: Message) -> None:
        if request.type == "execute_request" and (kind := request.metadata.get(KEEP)):
            self._cells.setdefault(request.id, Kept(request.id, str(kind)[:20]))
            if len(self._cells) > MAX_CELLS:
                self._drop_oldest()

    def find(self, request_id: object) -> Kept | None:
        """One request's messages, or with None the latest's."""
        if request_id is None:
            return next(reversed(self._cells.values()), None)
        return self._cells.get(str(request_id))

    def add(self, message: Message, parts: list[bytes]) -> bool:
        """Returns False for a cell's first output that is left out, and for a reply that is."""
        if (kept := self._cells.get(str(message.parent.get("msg_id")))) is None:
            return True
        is_reply = message.type == "execute_reply" and not kept.replied
        kept.replied |= is_reply
        size, closing = sum(map(len, parts)) + _OVERHEAD, message.type in _CLOSING
        if kept.size + size > MAX_SIZE + _MAX_CLOSING * closing or (kept.cut and not closing):
            was_cut, kept.cut = kept.cut, True
            return was_cut and not is_reply
        self.insert(kept.id, parts)
        return True

    def insert(self, request_id: str, parts: list[bytes]) -> None:
        """Keep a message whatever its size."""
        kept, size = self._cells[request_id], sum(map(len, parts)) + _OVERHEAD
        kept.messages.append(parts)
        kept.size += size
        self._size += size
        for other in [each for each in self._cells.values() if each is not kept]:
            if self._size > MAX_SIZE:
                self._size -= self._cells.pop(other.id).size

    def _drop_oldest(self) -> None:
        self._size -= self._cells.pop(next(iter(self._cells))).size
