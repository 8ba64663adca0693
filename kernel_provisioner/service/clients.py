"""One caller's supervisor, put together from the ordinary parts, and the checks on its clients' requests."""

import gc
import logging
import os
import socket
import uuid
from contextlib import closing
from pathlib import Path
from typing import assert_never
from weakref import WeakSet

from .. import audit
from ..audit.store import is_live
from ..errors import Code, SandboxError
from ..ipc import sockets
from ..ipc.framing import BadMessage
from ..ipc.link import Link, LinkClosed
from ..protocol import service
from ..protocol.base import Done, Failed
from ..protocol.control import LogUndo
from ..protocol.launch import Close, Detach, Join, Launch, Shutdown, Signal, Stop
from ..protocol.worker import Lines, Remove
from ..supervisor import cleanup
from ..supervisor.leases import Client
from ..supervisor.loop import Loop
from ..supervisor.process import Supervisor
from ..system import locks
from ..system.logs import ignoring
from ..system.paths import remove_tree
from ..system.users import peer_of
from .admission import ServiceAdmission
from .remote_worker import RemoteWorkers
from .root import Identity
from .validation import validated

_MAX_CONNECTIONS = 512  # Each may hold a message of 4 MiB.
_MAX_COLLECTIONS = 8  # Chores that clients have asked for.

_log = logging.getLogger(__name__)


def run(
    config: Path,
    reporter: Link[None],
    caller: Identity,
    state: Path,
    inbox: socket.socket,
    spawner: socket.socket,
) -> None:
    home = state / "run" / uuid.uuid4().hex[:12]
    with locks.locked(state / "run" / "starting"):
        (home / "sandboxes").mkdir(parents=True)
        locks.acquire(lock := os.open(home / "lock", os.O_RDWR | os.O_CREAT, 0o600))
    loop, workers = Loop([lock, spawner.fileno(), reporter.fileno()]), RemoteWorkers(state, spawner)
    admission = ServiceAdmission(config, caller, state, workers, reporter)
    supervisor = Supervisor(loop, state, home, workers, admission)
    clients = _Clients(supervisor, loop, admission, state)  # They stay connected until this process exits.
    root: Link[service.Connected] = Link(inbox, "service", service.Connected)

    def accept() -> None:
        try:
            for connected in root.ready():
                clients.accept(socket.socket(fileno=connected.fds[0]))
        except (LinkClosed, BadMessage):
            supervisor.stop()

    # The same user in other groups gets another supervisor, and comes here to join a lease.
    direct = sockets.listen(home / "socket")
    (home / "socket").chmod(0o666)  # Access is limited by the permissions of its parent folders.
    loop.watch(direct, lambda: clients.accept(direct.accept()[0]))
    gc.freeze()
    supervisor.run(inbox, accept)
    with ignoring(_log, "remove the caller's files", SandboxError):
        if workers.folder(home).parent.exists():
            workers.run(Remove([str(workers.folder(home))]))
    remove_tree(home)


class _Clients:
    def __init__(self, supervisor: Supervisor, loop: Loop, admission: ServiceAdmission, state: Path) -> None:
        self._supervisor, self._loop, self._admission, self._state = supervisor, loop, admission, state
        self._greeted: WeakSet[Client] = WeakSet()
        self._collections, self._caller = 0, admission.caller

    def accept(self, connection: socket.socket) -> None:
        if len(self._supervisor.clients) >= _MAX_CONNECTIONS or peer_of(connection).uid != self._caller.uid:
            return connection.close()
        is_alike = Identity.of_peer(connection) == self._caller
        client = self._supervisor.open_lease(Link(connection, "client", service.FromClient), self._handle)
        if not is_alike:
            client.refusal = "This sandbox has the groups of another process. Restart it from such a one."

    def _handle(self, client: Client, request: service.FromClient) -> None:
        try:
            self._check(client, request)
            if isinstance(request, Launch):
                self._supervisor.handle(client, validated(request, self._admission.reload()))
            elif isinstance(request, Signal | Shutdown | Join | Detach | Close | Stop):
                self._supervisor.handle(client, request)
            elif isinstance(request, service.CollectGarbage):
                self._collect(client, request, self._admission.reload().retention)
            else:
                client.link.answer(request, self._answer)
        except (SandboxError, OSError) as error:
            client.link.tell(Failed.of(error))
            if isinstance(request, Launch):
                self._admission.refused("settings")
                for fd in request.fds:
                    os.close(fd)

    def _check(self, client: Client, request: service.FromClient) -> None:
        theirs = request.version[:100] if isinstance(request, service.Hello) else "another version"
        if client not in self._greeted and theirs != service.version():
            raise SandboxError(
                f"The machine's service has jupyter-sandbox {service.version()}, and this environment has "
                f"{theirs}. Install the same version in both, and restart whichever was upgraded."
            )
        self._greeted.add(client)
        if self._admission.caller.uid == 0 and isinstance(request, Launch | Stop | service.CollectGarbage):
            raise SandboxError(
                "root is the service's administrator, and has no kernels in it. Do this as an ordinary "
                "user. To stop the service itself, send it SIGTERM, as `systemctl stop` does."
            )
        if isinstance(request, Launch) and client.refusal:
            raise SandboxError(client.refusal, code=Code.REFUSED)
        if (isinstance(request, Launch) and client.lease.launching) or (
            isinstance(request, service.CollectGarbage) and self._collections >= _MAX_COLLECTIONS
        ):
            raise SandboxError("The service does not take that request now.")

    def _answer(
        self,
        request: service.Hello
        | service.GetAdminSettings
        | service.OpenStateFolder
        | service.EndPaused
        | LogUndo,
    ) -> Done:
        match request:
            case service.Hello():
                return Done()
            case service.GetAdminSettings():
                return service.ServiceSettings(self._admission.reload().written)
            case service.OpenStateFolder():
                return service.StateFolder([os.open(self._state, os.O_PATH | os.O_DIRECTORY)])
            case service.EndPaused(kernel_id, reason):
                if cleanup.end_paused(self._state, kernel_id, reason):
                    self._admission.log_written(kernel_id)
                return Done()
            case LogUndo(kernel_id, detail, action):
                path = audit.log_path(self._state, kernel_id)
                if not path.exists() or is_live(path):
                    raise SandboxError("That kernel's log is missing, or still has its warden.")
                most = self._admission.reload().ceilings(self._state)["audit_max_size"]
                with closing(audit.AuditLog.open(self._state, kernel_id, max_size=most)) as log:
                    log.append("policy", {"action": action, "detail": detail[:1000]}, cell=None)
                self._admission.log_written(kernel_id)
                return Done()
        assert_never(request)

    def _collect(self, client: Client, request: service.CollectGarbage, retention: float | None) -> None:
        def work() -> None:
            with ignoring(_log, "answer a client", LinkClosed):
                client.link.answer(
                    request, lambda _: Lines(self._admission.keep_house(retention, request.images))
                )

        def on_exit(_: bool) -> None:
            self._collections -= 1

        self._collections += bool(self._loop.chore(work, client.link.fileno(), on_exit=on_exit))
