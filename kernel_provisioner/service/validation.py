"""Checks a client's launch, and builds it anew from the parts that the client may choose."""

import hashlib
import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..errors import SandboxError
from ..gates.channels.clients import CHANNELS
from ..policy import SETTINGS, Policy, PolicyError, bounds, images
from ..policy.settings import Order as Strictness
from ..policy.settings import jsonable, parse_settings
from ..protocol.launch import Claim, Launch, Order
from ..system import logs
from ..system.paths import checked_name
from .config import CallerConfig

_WHERE = "The kernel's settings"
_MAX_TEXT = 4096  # Characters of a path or a note.
_MAX_NOTES = 64


def validated(launch: Launch, config: CallerConfig) -> Launch:
    """Only the form of each path is checked here. A worker looks at what the paths lead to.

    Of the client's order, only its Python, its home and `memory_is_default` are used. The last can only
    lower a limit. The rest follows from the policy.
    """
    claim, python, home = launch.claim, launch.order.python, os.path.normpath(launch.order.home)
    try:
        _check_form(launch.order, claim, launch.fds)
    except (ValueError, OSError) as error:
        raise SandboxError(f"The service does not understand the request: {error}.") from None
    if (pythons := config.options.pythons) is not None and python not in pythons:
        raise PolicyError(
            f"{python} is not among the Pythons that the administrator allows ({', '.join(pythons)})."
        )
    ceilings = config.ceilings(Path(home))
    policy = replace(_held_to(ceilings, claim.policy.to_json()), audit_retention=config.retention)
    if policy.project_mode == "none" and claim.project:
        raise PolicyError(f'{_WHERE}: project_mode = "none" shares no project.')
    if policy.gpus:
        raise PolicyError("The machine's service does not offer GPUs. Remove that setting.")
    environ = claim.environ | {"HOME": home, "PATH": os.environ["PATH"]}
    order = Order.of(policy, python, environ, launch.order.memory_is_default)
    as_json = {name: jsonable(each) for name, each in ceilings.items()}
    # Only the administrator can turn on debug logging, because all callers share the service's log.
    fixed = {"ceilings": as_json, "granted": as_json["allow_hosts"], "debug": logs.is_debugging()}
    return Launch(launch.version, order, msgspec.structs.replace(claim, policy=policy, **fixed), launch.fds)


def _check_form(order: Order, claim: Claim, fds: list[int]) -> None:
    checked_name(claim.id)
    claim.key.encode("latin-1")
    if claim.signature_scheme not in {f"hmac-{name}" for name in hashlib.algorithms_guaranteed}:
        raise ValueError("the signature scheme is unknown")
    if not 0 <= claim.umask <= 0o777 or len(claim.notes) > _MAX_NOTES:
        raise ValueError("a number is out of range")
    paths = [order.python, order.home, claim.cwd, claim.project or "/"]
    if not all(path.startswith("/") and "\0" not in path for path in paths):
        raise ValueError("a path is not absolute")
    if any(len(text) > _MAX_TEXT for text in (*paths, claim.notebook or "", *claim.notes)):
        raise ValueError("a text is too long")
    if len(fds) != len(CHANNELS):
        raise ValueError("the kernel's sockets are missing")
    for fd in fds:
        listener = socket.socket(fileno=fd)
        try:
            if listener.type != socket.SOCK_STREAM or not listener.getsockopt(
                socket.SOL_SOCKET, socket.SO_ACCEPTCONN
            ):
                raise ValueError("a socket is not listening")
        finally:
            listener.detach()


def _held_to(ceilings: dict[str, Any], sent: dict[str, Any]) -> Policy:
    """An honest client has lowered its settings already, so a value beyond a ceiling is refused."""
    lifted = {name: "off" for name in sent if sent[name] is None and SETTINGS[name].order is Strictness.LOWER}
    chosen: dict[str, Any] = {"project": None} | parse_settings(sent | lifted, _WHERE)
    if missing := sent.keys() - chosen.keys():
        raise PolicyError(f"{_WHERE}: {min(missing)} has no value.")
    for name, value in chosen.items():
        if name in ceilings and name not in ("audit_retention", "image", "gpus"):
            bounds.check_value(name, value, ceilings[name])
            chosen[name] = bounds.clamped(name, value, ceilings[name])
    images.check_allowed(os.path.normpath(chosen["image"]), ceilings["image"], "the service's settings")
    if chosen["profile"] == "hostile" and chosen["isolation"] != "microvm":
        raise PolicyError(f"{_WHERE}: the hostile profile needs a microVM.")
    return Policy(**chosen)
