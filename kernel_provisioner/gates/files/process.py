"""The gate as a process: it answers the warden on the link, and the guest on the transport."""

import logging
import select
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import assert_never

from ...errors import GuestFault, SandboxError
from ...ipc.link import Link, LinkClosed
from ...protocol.base import Done
from ...protocol.checkpoints import FileTables
from ...protocol.gates import (
    AttachFiles,
    Cell,
    ChargeDisk,
    ClaimFiles,
    Close,
    DiskUsage,
    Fault,
    ListOpenFiles,
    MeasureDisk,
    OpenFiles,
    ReleaseUnseen,
    SaveFiles,
    ToFilesGate,
)
from ...storage.quota import Quota
from ...system import logs
from ...system.locks import Turn
from . import wire
from .advice import Advice
from .claim import measure, open_shares
from .report import Report
from .scratch import Calls, Changes
from .server import Server
from .tables import CannotSave
from .transport import Device, Disconnected, Stream
from .tree import Share, Tree
from .undo_hooks import UndoHooks

_QUIET = 0.2  # Seconds without a request, after which the gate does its chores.


_log = logging.getLogger(__name__)


def run(warden: socket.socket) -> None:
    """Serve until the warden sends ``Close`` or hangs up."""
    gate = _Gate(Link(warden, "warden", ToFilesGate))
    with suppress(LinkClosed):
        gate.serve()


class _Gate:
    def __init__(self, link: Link[ToFilesGate]) -> None:
        self._link = link
        self._report = Report(link)
        self._quota = Quota(self._report)
        self._undo = UndoHooks(self._report)
        self._tree = Tree((0, 0))
        self._transport: Device | Stream | None = None
        self._server: Server | None = None
        self._scratch: Calls | None = None
        self._turn = Turn()  # Held by the main thread, or by the one that answers for scratch space.
        self._shares: list[Share] = []
        self._claimed = False
        self._closed = False

    def serve(self) -> None:
        link, quiet_at = self._link.fileno(), time.monotonic() + _QUIET
        poller, polled, has_chores = select.poll(), None, True
        while not self._closed:
            watch = self._server.watch.fd if self._server else None
            guest = self._transport.waits_for() if self._transport else None
            if polled != (watch, guest):
                # The host's edits are read first, because a request may have been sent after one of them.
                poller, polled = select.poll(), (watch, guest)
                if watch is not None:
                    poller.register(watch, select.POLLIN)
                poller.register(link, select.POLLIN)
                if guest:
                    poller.register(*guest)
            ready = poller.poll(max(0, quiet_at - time.monotonic()) * 1000 if has_chores else None)
            with self._turn:
                for fd, _ in ready:
                    if fd == link:
                        for message in self._link.ready():
                            self._link.answer(message, self._handle)
                    else:
                        self._attend(is_watch=fd == watch)
                    if fd != watch:
                        quiet_at, has_chores = time.monotonic() + _QUIET, True
                if self._server:
                    self._server.write_held(only_if_due=True)
                self._undo.settle_if_due()
                if has_chores and time.monotonic() >= quiet_at and not self._closed:
                    pause = self._do_chores()
                    quiet_at, has_chores = time.monotonic() + (pause or 0), pause is not None

    def _serve_scratch(self, calls: Calls) -> None:
        try:
            calls.serve()
        except LinkClosed:
            pass
        except Exception:
            _log.exception("The gate can no longer follow scratch space.")
            with self._turn:
                self._link.tell(Fault("The files gate can no longer follow changes to scratch space."))

    def _attend(self, is_watch: bool) -> None:
        try:
            if self._server and is_watch:
                self._server.catch_up()
            elif self._server and self._transport:
                self._transport.advance(self._server.answer)
        except GuestFault as fault:
            self._disconnect()
            self._link.send(Fault(f"The guest broke the files protocol: {fault}."))
        except Disconnected:
            self._disconnect()

    def _do_chores(self) -> float | None:
        """Returns the seconds until there is more to do, if there is any."""
        self._undo.settle()
        self._quota.reclaim(0)
        for share in self._shares:
            if share.guard.has_chores():
                share.guard.do_chores()
                return 0
        if self._server:
            self._server.watch.rest()
        is_watching = self._server is not None and self._server.watch.fd is not None
        has_pins = self._server is not None and self._server.handles.pins.expire()
        return _QUIET if is_watching or has_pins or self._undo.is_unsettled() else None

    def _send(self, header: bytes, body: wire.Body) -> None:
        if self._transport:
            self._transport.send(header, body)

    def _disconnect(self) -> None:
        if self._transport and self._server:
            self._transport.close()
            self._server.contents.close_all()
        self._transport = None

    def _handle(self, request: ToFilesGate) -> Done:
        try:
            match request:
                case AttachFiles():
                    self._attach(request)
                case ClaimFiles():
                    self._claim(request)
                case Cell():
                    self._attend(is_watch=True)
                    if self._server:
                        self._server.cell_boundary()
                    self._undo.begin(request.cell)
                    self._end_cell()
                case ListOpenFiles():
                    return self._server.open_files() if self._server else OpenFiles()
                case ReleaseUnseen():
                    for share in self._shares:
                        share.guard.release_unseen()
                case MeasureDisk():
                    self._quota.reclaim(0)
                    return DiskUsage(self._quota.used(), self._quota.growth)
                case ChargeDisk():
                    self._quota.elsewhere = max(0, request.size)
                    return DiskUsage(self._quota.used(), self._quota.growth)
                case SaveFiles():
                    if self._server:
                        self._server.cell_boundary()
                    return FileTables(self._undo.mark(self._store), self._save_tables())
                case Close():
                    self._closed = True
                    self._disconnect()
                    self._undo.close()
                    self._end_cell()
                case _:
                    assert_never(request)
        except CannotSave:
            raise
        except (SandboxError, OSError) as error:
            raise SandboxError(f"The files gate failed: {error}") from error
        return Done()

    def _save_tables(self) -> str:
        """gVisor opens its files again by their paths. A microVM's Linux keeps the gate's ids."""
        return self._server.tables.save() if self._server and isinstance(self._transport, Stream) else ""

    def _attach(self, request: AttachFiles) -> None:
        if self._server:
            raise SandboxError("it is attached already")
        self._tree.owner = request.owner
        is_local = request.kind == "device"
        gvisor = is_local and not request.direct
        self._server = Server(self._tree, self._quota, self._report, self._undo, self._send, gvisor)
        fd = request.fds[0]
        self._transport = Device(fd) if is_local else Stream(fd, request.path, self._server.outdate_all)
        for listener in request.fds[1:]:
            self._scratch = Calls(listener, self._turn)
            threading.Thread(target=self._serve_scratch, args=(self._scratch,), daemon=True).start()

    def _claim(self, claim: ClaimFiles) -> None:
        if self._claimed:
            raise SandboxError("it is claimed already")
        self._claimed, self._store = True, Path(claim.undo)
        logs.serve_kernel(claim.id, claim.debug)
        claim.remedies.use()
        self._report.advice = Advice(claim)
        self._quota.begin(claim.policy.disk, claim.growth)
        self._shares = open_shares(claim, self._report.note)
        direct = [share for share in self._shares if claim.shares[share.name].direct]
        for share in self._shares:
            if share.area == "scratch":
                self._quota.include(partial(measure, share))
            elif share.is_project:
                self._undo.watch(share, Path(claim.undo), claim.policy)
            if share not in direct:
                self._tree.add(share)
        if any(share.staged for share in self._shares):
            if not self._server:
                raise SandboxError("it is not attached yet")
            self._server.stage(self._shares, claim.policy.undo_max_size)
        if self._scratch:
            self._scratch.changes = changes = Changes(direct, self._quota, self._report)
            self._quota.reclaim = changes.space.reclaim
        if claim.tables and self._server:
            self._server.tables.restore(claim.tables, claim.state)
        _log.debug("Serving %d shares.", len(self._shares))

    def _end_cell(self) -> None:
        self._report.end_cell()
        for share in self._shares:
            share.guard.end_cell()
        self._quota.settle()
