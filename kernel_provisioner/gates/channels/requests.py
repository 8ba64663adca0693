"""A client's request and its progress. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .messages import Message

COMMS = ("comm_open", "comm_msg", "comm_close")
_MAX_CODE = 128 << 10  # Characters of a cell in one audit record. The rest follows in further records.
_DEBUG_CODE = ("expression", "value", "variableName", "srcVariableName", "dstVariableName", "breakpoints")


@dataclass(frozen=True)
class Stop:
    """Why a cell was stopped: one of the documented error names, and its text."""

    name: str
    text: str

    def afterwards(self) -> "Stop":
        """For the cells that follow one which was stopped by ending its sandbox. They met no limit."""
        if self.name not in ("CellTimeout", "TaskTimeout", "KeyboardInterrupt"):
            return self
        return Stop(
            "SandboxLost", f"The sandbox has ended, and runs nothing until it is restarted. {self.text}"
        )


@dataclass(eq=False)
class Request:
    channel: str
    sender: bytes
    message: Message
    cell: int | None = None
    aborted: bool = False  # An earlier cell failed while this one was in the queue.
    busy: bool = False  # The kernel has published `busy` for this request.
    idle: bool = False  # The kernel has published `idle` for this request.
    reply: Message | None = None
    answered: bool = False
    waiting: bool = False  # The code waits for a person, at `input()` or at a breakpoint.
    elapsed: float = 0.0  # Running time, which the clocks keep.
    extra: float = 0.0  # Time that a person has granted on top of the limit.
    stop: Stop | None = None
    traceback: list[str] = field(default_factory=list)  # Where the kernel was when it was stopped.
    last_outputs: list[Message] = field(
        default_factory=list
    )  # What came with the reply, such as %load's text.

    @property
    def lane(self) -> tuple[str, str]:
        return self.channel, str(self.message.header.get("subshell_id") or "")

    @property
    def executes(self) -> bool:
        return self.message.type == "execute_request"

    @property
    def is_comm(self) -> bool:
        return self.message.type in COMMS

    @property
    def is_cell(self) -> bool:
        return self.executes and bool(str(self.message.content.get("code", "")).strip())

    @property
    def shows_output(self) -> bool:
        return self.is_cell and not self.message.content.get("silent")

    @property
    def reply_type(self) -> str:
        return self.message.type.removesuffix("_request") + "_reply"

    def expects(self, channel: str, reply: Message) -> bool:
        return not (self.is_comm or self.reply) and (channel, reply.type) == (self.channel, self.reply_type)

    def described(self) -> list[dict[str, Any]]:
        """Return the fields of the request's ``cell`` records, or none if it has no code to run."""
        content, kind = self.message.content, self.message.type.removesuffix("_request")
        fields: dict[str, Any] = {}
        if self.executes:
            kind, code = "execute" if self.is_cell else "expression", str(content.get("code", ""))
            if expressions := content.get("user_expressions"):
                fields["expressions"] = str(expressions)[:_MAX_CODE]
            elif not self.is_cell:
                return []
            fields["cell_id"] = _text(self.message.metadata.get("cellId"))
        elif self.is_comm:
            # Its data stays out of the log: a password widget sends its value this way.
            kind, code = "comm", ""
            fields = {"comm_id": _text(content.get("comm_id")), "message": self.message.type}
        elif kind in ("complete", "inspect"):  # Both evaluate the expression at the cursor.
            code, cursor = str(content.get("code", "")), content.get("cursor_pos")
            at = cursor if isinstance(cursor, int) else len(code)
            code = code[:at].rpartition("\n")[2] + code[at:].partition("\n")[0]
        elif kind == "debug" and isinstance(arguments := content.get("arguments"), dict):
            code = "\n".join(str(arguments[name]) for name in _DEBUG_CODE if arguments.get(name))
            fields["command"] = _text(content.get("command"))
        else:
            return []
        if not code and kind not in ("comm", "expression"):
            return []
        if self.lane[1]:
            fields["subshell"] = _text(self.lane[1])
        first = {"event": "start", "kind": kind, "channel": self.channel, "code": code[:_MAX_CODE], **fields}
        rest = range(_MAX_CODE, len(code), _MAX_CODE)
        return [first, *({"event": "code", "code": code[at : at + _MAX_CODE]} for at in rest)]


def _text(value: object) -> str | None:
    return None if value is None else str(value)[:200]


def ticking(running: Iterable[Request]) -> list[Request]:
    """The requests whose time counts: not waiting for a person, nor behind another in the kernel's queue."""
    running = list(running)
    taken = {request.lane for request in running if request.busy and not request.idle}
    return [each for each in running if not each.waiting and (each.busy or each.lane not in taken)]
