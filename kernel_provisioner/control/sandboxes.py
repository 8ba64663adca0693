"""Finding running sandboxes, and changing or ending them."""

import logging
import os
from collections.abc import Callable, Container, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from ..client import service
from ..client.state import state_home
from ..errors import Code, SandboxError
from ..ipc import addresses, sockets, wardens
from ..ipc.link import Link, LinkClosed
from ..policy.hosts import HOST_LOOPBACK, parse_rule
from ..protocol import control
from ..protocol.base import Failed
from ..protocol.launch import Stop
from ..storage import paused
from ..system import locks
from ..system.logs import ignoring

_STOP_PATIENCE = 60.0

_log = logging.getLogger(__name__)


class _Found(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def user(self) -> str | None: ...
    @property
    def status(self) -> control.Status: ...


S = TypeVar("S", bound=_Found)


@dataclass(frozen=True)
class RunningSandbox:
    address: Path
    status: control.Status  # As it was when the sandbox was found.
    user: str | None = None  # It is set only for the service's administrator.

    @property
    def id(self) -> str:
        """The kernel's id, which is empty for a sandbox in the pool."""
        return self.status.id or ""

    def kill(self) -> None:
        wardens.call(self.address, control.Kill())

    def allow(self, host: str) -> list[str]:
        """Returns the rules that are now in force, as ``revoke`` does."""
        rule = parse_rule(host)
        if str(rule.target).rpartition(".")[2] == "localhost":
            raise SandboxError(
                f"In a sandbox, localhost is the sandbox itself. To reach this machine, allow "
                f"{replace(rule, target=HOST_LOOPBACK)}{'' if rule.ports else ' with its port'}, and use the "
                f"name {HOST_LOOPBACK} in your code."
            )
        return wardens.call(self.address, control.Allow(str(rule))).allow_hosts

    def revoke(self, host: str, exact: bool = False) -> list[str]:
        """Close the host on every port or, with ``exact``, remove only the rule that is written so."""
        return wardens.call(self.address, control.Revoke(str(parse_rule(host)), exact)).allow_hosts

    def forward(self, port: int) -> control.Forwarded:
        """Open a guest's port to this process's user."""
        network = os.stat("/proc/self/ns/net").st_ino
        return wardens.call(self.address, control.ForwardPort(_checked_port(port), os.geteuid(), network))

    def unforward(self, port: int) -> None:
        wardens.call(self.address, control.UnforwardPort(_checked_port(port)))

    def ports(self) -> list[control.PortStatus]:
        return wardens.call(self.address, control.ListPorts()).ports

    def extend(self, setting: control.TimeLimit, seconds: float) -> None:
        wardens.call(self.address, control.Extend(setting, seconds))

    def set_timeout(self, request_id: str, seconds: float) -> None:
        wardens.call(self.address, control.SetTimeout(request_id, seconds))

    def interrupt(self, request_id: str) -> None:
        wardens.call(self.address, control.Interrupt(request_id))

    def new_task(self) -> None:
        wardens.call(self.address, control.NewTask())


def _checked_port(port: int) -> int:
    if not isinstance(port, int) or isinstance(port, bool) or not 0 < port < 1 << 16:
        raise SandboxError(f"{port!r} is not a port. Give a number from 1 to 65535.")
    return port


def running(
    state: Path | None = None,
    prefix: str | None = None,
    on_silent: Callable[[SandboxError], object] = lambda _: None,
    timeout: float = wardens.TIMEOUT,
    among: Container[str | None] | None = None,
) -> list[RunningSandbox]:
    """Each kernel's sandbox, oldest first, and then the pool's. ``on_silent`` hears of a warden that stalls.

    With ``prefix``, only the wardens of kernels whose id begins so are asked. ``among`` names whole ids.
    """
    states = service.visible_states(state or state_home())
    users = {at: user for each, user in states.items() for at in addresses.control_sockets(each, prefix)}
    users = {at: user for at, user in users.items() if among is None or addresses.kernel_of(at) in among}
    statuses, errors = wardens.statuses(users, timeout)
    for error in errors:
        on_silent(error)
    found = [RunningSandbox(address, status, users[address]) for address, status in statuses.items()]
    return sorted(found, key=lambda each: each.status.started)


def get(kernel_id: str, state: Path | None = None, timeout: float = wardens.TIMEOUT) -> RunningSandbox:
    """By the kernel's whole id. While a restart overlaps two sandboxes, this is the newer one."""
    errors: list[SandboxError] = []
    if found := [each for each in running(state, kernel_id, errors.append, timeout) if each.id == kernel_id]:
        return found[-1]
    raise errors[0] if errors else SandboxError("This kernel has no running sandbox.", code=Code.NOT_FOUND)


def status_at(address: Path) -> control.Status:
    return wardens.call(address, control.GetStatus())


def find(wanted: str, state: Path | None = None) -> RunningSandbox:
    """By what a person typed: an id, a unique prefix of one or ``last``, perhaps after ``USER:``."""
    found = candidates(wanted, state)
    if (
        not found
        and wanted
        and any(each.startswith(wanted) for each in paused.read_all(state or state_home()))
    ):
        text = f"That sandbox is paused. `jupyter sandbox resume {wanted}` starts it again."
        raise SandboxError(text, code=Code.NOT_FOUND)
    return choose(wanted, found, "running kernel")


def candidates(wanted: str, state: Path | None = None) -> list[RunningSandbox]:
    wanted = wanted.rpartition(":")[2]
    errors: list[SandboxError] = []
    asked = running(state, "" if wanted == "last" else wanted, errors.append) if wanted else []
    if errors:  # The silent one may be the kernel that was meant.
        raise errors[0]
    return asked


def choose(wanted: str, among: Iterable[S], kind: str) -> S:
    user, _, wanted = wanted.rpartition(":")
    found = list(
        {(each.user, each.id): each for each in among if each.id and user in ("", each.user)}.values()
    )
    if wanted == "last":
        found = sorted(found, key=lambda each: each.status.started)[-1:]
    else:
        found = [each for each in found if wanted and each.id.startswith(wanted)]
        if len({each.user for each in found}) == 1:  # One user's id must not shadow another's.
            found = [each for each in found if each.id == wanted] or found
    if len(found) != 1:
        text = f"{kind} matches {wanted!r}. `jupyter sandbox ps` lists them."
        raise SandboxError(f"{'More than one' if found else 'No'} {text}", code=Code.NOT_FOUND)
    return found[0]


def stop_all(state: Path | None = None) -> int:
    """Stop each supervisor with all its sandboxes, and wait until they have gone. Returns how many ran."""
    if service.socket_path():
        with closing(service.connect()) as link, suppress(LinkClosed):
            link.send(Stop())
            if isinstance(refusal := link.receive(_STOP_PATIENCE), Failed):
                raise SandboxError(refusal.text, code=refusal.code)
        return 1
    count = 0
    for home in addresses.supervisors(state or state_home()):
        with ignoring(_log, f"stop {home}", OSError, LinkClosed), open(home / "lock") as lock:
            with closing(Link[None](sockets.connect(home / "socket"), "supervisor")) as supervisor:
                supervisor.send(Stop())
            count += 1
            locks.acquire(lock, shared=True)
    return count
