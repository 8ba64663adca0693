"""Requests to the gateway, with the settings of Jupyter's own client, and a sentence for each failure."""

import asyncio
import json
import socket
import ssl
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import urlencode, urlsplit

from jupyter_server.gateway.gateway_client import GatewayClient
from jupyter_server.utils import url_path_join
from tornado import httpclient, httputil, websocket

from ..route import GATEWAY_HEADER, PREFIX, Refusal, in_thread

_MAX_ANSWER = 64 << 20  # Bytes. The largest usual answers are a long log's first outline, and an export.
_MAX_MESSAGE = 64 << 10  # Bytes of one list of questions, which has ten at most.
_MAX_TEXT = 4_000  # Characters of a refusal's message.
_PING = 30.0  # Seconds. A tunnel that has dropped may never close its connections.
_STATUSES = (200, 202, 400, 403, 404, 405, 409)  # Those that the routes give.


class Failure(Refusal):
    """The gateway gave no answer that can be used. No route has this status for anything else."""

    def __init__(self, what: str) -> None:
        super().__init__(502, f"The gateway at {place()} {what}")


class NotServed(Failure):
    """The gateway answers, but does not serve the routes."""


class TooLarge(Failure):
    pass


def place() -> str:
    """The gateway's host and port. The rest of its URL may hold a password."""
    return urlsplit(GatewayClient.instance().url or "").netloc.rpartition("@")[2]


def _options() -> dict[str, Any]:
    # A redirect would take the token to wherever it points, and a compressed answer has no bound.
    own = {"follow_redirects": False, "decompress_response": False}
    options: dict[str, Any] = GatewayClient.instance().load_connection_args(headers={})  # type: ignore[no-untyped-call]
    return options | own


async def fetch(
    route: str,
    query: Mapping[str, str] = {},
    body: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> tuple[int, bytes]:
    """A GET or, with a ``body``, a POST. Neither is repeated. ``timeout`` shortens the client's own."""
    url = url_path_join(GatewayClient.instance().url or "", PREFIX, route)
    options, received = _options(), bytearray()
    if timeout:
        options["request_timeout"] = min(timeout, options["request_timeout"])
    if body is not None:
        options |= {"method": "POST", "body": json.dumps(body)}
        options["headers"]["Content-Type"] = "application/json"

    def receive(chunk: bytes) -> None:
        received.extend(chunk)
        if len(received) > _MAX_ANSWER:
            raise httputil.HTTPInputError("The answer is too large.")

    # Jupyter's shared client has ten connections, which requests that wait would take from its kernels.
    client = httpclient.AsyncHTTPClient(force_instance=True)
    try:
        response = await client.fetch(
            f"{url}?{urlencode(query, errors='replace')}" if query else url,
            raise_error=False,
            streaming_callback=receive,
            **options,
        )
    except Exception as error:
        if len(received) > _MAX_ANSWER:
            raise TooLarge(f"gave an answer of over {_MAX_ANSWER >> 20} MiB, which is refused.") from None
        raise Failure(_cause(error, is_action=body is not None)) from None
    finally:
        client.close()
    _check_status(response)
    return response.code, bytes(received)


def _cause(error: Exception, is_action: bool) -> str:
    """An error's own text is left out, because it may quote a header or the URL."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that is not trusted: {error.verify_message}."
    if isinstance(error, socket.gaierror):
        return "cannot be found: its name does not resolve."
    check = "Check that it runs, and that any tunnel to it is up."
    if isinstance(error, ConnectionRefusedError):
        return f"refuses the connection. {check}"
    if isinstance(error, ssl.SSLError):
        what = f"failed the TLS exchange ({error.reason})"
    elif isinstance(error, OSError) and error.strerror:
        what = f"cannot be reached ({error.strerror})"
    elif isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
        what = "did not answer in time"
    else:
        what = "gave no whole answer"
    return f"{what}. {check}" + " It may have done this all the same: see the audit log." * is_action


def _check_status(response: httpclient.HTTPResponse) -> None:
    is_ours = GATEWAY_HEADER in response.headers
    if is_ours and response.code in _STATUSES:
        return
    if response.code in (401, 403):
        raise Failure("refuses this server's token. Set JUPYTER_GATEWAY_AUTH_TOKEN to its KG_AUTH_TOKEN.")
    if is_ours and response.code == 501:
        raise NotServed("has no token, so it serves no panel. Start it with KG_AUTH_TOKEN.")
    if response.code == 404:
        raise NotServed(
            "does not serve the panel: its jupyter-sandbox is missing or older, or it was started without "
            "the locked-down mode or `--api=kernel_provisioner.server`."
        )
    raise Failure(f"answered with status {response.code}. See its log, and that of any proxy before it.")


def not_understood() -> Failure:
    return Failure("gave an answer that is not understood. Install the same jupyter-sandbox on both sides.")


def decode(status: int, data: bytes) -> dict[str, Any]:
    """Returns an answer, or raises the gateway's refusal."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        answer = json.loads(data, parse_constant=refuse)
        json.dumps(answer, allow_nan=False)  # A number such as 1e999 has become infinite.
    except (ValueError, RecursionError):
        raise not_understood() from None
    if not isinstance(answer, dict) or (status >= 400 and not isinstance(answer.get("message"), str)):
        raise not_understood()
    if status >= 400:
        more = {name: answer[name] for name in ("conflicts", "total", "needs_force") if name in answer}
        raise Refusal(status, answer["message"][:_MAX_TEXT], **more)
    return answer


async def ask(
    route: str, query: Mapping[str, str] = {}, body: Mapping[str, Any] | None = None
) -> tuple[int, dict[str, Any]]:
    status, data = await fetch(route, query, body)
    return status, await in_thread(decode, status, data)


async def connect(route: str) -> websocket.WebSocketClientConnection:
    url = url_path_join(GatewayClient.instance().ws_url or "", PREFIX, route)
    try:
        request = httpclient.HTTPRequest(url, **_options())
        connecting = asyncio.ensure_future(
            websocket.websocket_connect(request, ping_interval=_PING, max_message_size=_MAX_MESSAGE)
        )
        return await asyncio.shield(connecting)
    except asyncio.CancelledError:
        # Tornado goes on connecting, and the gateway would take that connection for a page to ask.
        connecting.add_done_callback(lambda done: None if done.exception() else done.result().close())
        raise
    except Exception as error:
        raise Failure(_cause(error, is_action=False)) from None
