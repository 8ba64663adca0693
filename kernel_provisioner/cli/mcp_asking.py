"""Puts a sandbox's questions about unlisted hosts to the MCP client's user, by elicitation.

Up to MCP 2025-11-25 a server sends its question during the call. Later revisions end the call with the
question, and the client calls again with the answer. The cell runs on across those *rounds*.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp.types import (
    CallToolResult,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    InputRequiredResult,
)

from ..api import HostRequest
from ..policy.hosts import bracketed, normalise, reserved_kind
from . import mcp_content as content

Reply = CallToolResult | InputRequiredResult

_MAX_ROUNDS = 9  # The SDK's client gives up on a call after ten.
_MAX_ABANDONED = 16  # Finished calls that are kept for a client that has not come back.
_KEY = "host"
# There is no "always": the command line fixes this server's policy, and a client may answer by itself.
_SCHEMA = {
    "type": "object",
    "properties": {
        "allow": {
            "type": "string",
            "title": "Allow",
            "description": "once: this connection. kernel: that host, until the sandbox ends.",
            "enum": ["once", "kernel", "deny"],
            "default": "once",
        }
    },
}


@dataclass
class _Call:
    task: asyncio.Task[CallToolResult]
    context: Context[Any, Any]
    rounds: int = 0
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    question: tuple[str, asyncio.Future[str]] | None = None  # It is yet to be sent.
    sent: asyncio.Future[str] | None = None


def can_ask(context: Context[Any, Any]) -> bool:
    elicitation = context.client_capabilities.elicitation if context.client_capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


class Elicitation:
    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}  # Oldest first, which is the order in which they run.

    async def on_ask(self, request: HostRequest) -> str:
        call = next((each for each in self._calls.values() if not each.task.done()), None)
        if call is None or call.rounds >= _MAX_ROUNDS:
            return "deny"
        if call.context.session.can_send_request:
            try:
                asking = call.context.session.elicit_form(_message(request), _SCHEMA, call.context.request_id)
                return _choice(await asking)
            except MCPError:
                return "deny"
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        call.question = _message(request), answer
        call.asked.set()
        return await answer

    async def attend(
        self, context: Context[Any, Any], work: Callable[[], Coroutine[Any, Any, CallToolResult]]
    ) -> Reply:
        """Start ``work``, or give it this round's answer. Returns its result or its next question."""
        if (state := context.request_state) is None:
            for each in [state for state, call in self._calls.items() if call.task.done()][:-_MAX_ABANDONED]:
                del self._calls[each]
            state = os.urandom(8).hex()
            self._calls[state] = _Call(asyncio.create_task(work()), context)
        if (call := self._calls.get(state)) is None:
            return content.of_failure("That call is over. Its code ran, and its output is lost.")
        if call.sent and not call.sent.done():
            call.sent.set_result(_choice((context.input_responses or {}).get(_KEY)))
        waiting = asyncio.create_task(call.asked.wait())
        try:
            await asyncio.wait([call.task, waiting], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            call.task.cancel()
            raise
        finally:
            waiting.cancel()
        if call.task.done():
            if call.question and not call.question[1].done():
                call.question[1].set_result("deny")
            self._calls.pop(state, None)
            return call.task.result()
        assert call.question
        (message, call.sent), call.question, call.rounds = call.question, None, call.rounds + 1
        call.asked.clear()
        request = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=_SCHEMA))
        return InputRequiredResult(input_requests={_KEY: request}, request_state=state)


def _message(request: HostRequest) -> str:
    host = normalise(request.host)
    place = {"loopback": ", on your own machine", "private": ", on a private network"}
    return (
        f"Code in the sandbox wants to connect to {bracketed(host)}:{request.port}"
        f"{place.get(reserved_kind(host) or '', '')}. If you allow it, the code can send data there."
    )


def _choice(result: object) -> str:
    if not isinstance(result, ElicitResult) or result.action != "accept":
        return "deny"
    chosen = (result.content or {}).get("allow", "once")
    return str(chosen) if chosen in ("once", "kernel") else "deny"
