"""One jailed Firecracker, seen from the process that started it."""

import os
import re
import select
import socket
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import SandboxError
from ...images.disk import INIT
from ...ipc import sockets
from ...runtimes.firecracker import Runtime, versions_of
from ...system import linux
from .api import Api, Refused
from .balloon import SETTINGS, Balloon
from .jail import API, PORTS, Jail, jailed_user, keep

SCRATCH = "scratch"  # The drive.
EMPTY = "empty"  # What that drive holds until a sandbox is claimed.
SAVED = ("state", "memory")  # A snapshot's files.

_POLL = 0.0005  # Seconds between looks for the API's socket.
_SAVE_PATIENCE = 3600.0  # Seconds. The warden has a shorter limit of its own.
_SETTLE = 0.02  # Seconds. A packet that is on its way at the pause can stall vsock in Firecracker 1.16.0.
_MAX_LOG = 1 << 16  # What a pipe holds. Firecracker drops what its guest prints beyond that.
_MAX_DIAGNOSIS = 1500
# A guest ends by resetting its CPU, which Firecracker takes as the order to exit.
_BOOT = (
    f"root=/dev/vda rootfstype=squashfs ro init={INIT} console=ttyS0 quiet loglevel=3 reboot=k panic=-1 "
    "pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd swiotlb=noforce"
)
_TRACE = re.compile(r"^\[ *\d+\.\d+\] (?!Kernel panic).*$|^\d{4}-\S+ \[.*?\]", re.MULTILINE)


def boot_files(runtime: Runtime) -> dict[str, Path]:
    return {"kernel": runtime.kernel} | ({"initrd": runtime.initrd} if runtime.initrd else {})


class Vmm:
    """``patience`` bounds each wait, in seconds."""

    def __init__(self, jail: Jail, patience: float, enter: Callable[[], None] = lambda: None) -> None:
        self._jail = jail
        self._patience = patience
        self._enter = enter
        self._api: Api | None = None
        self._said = b""
        for path in (jail.ports / EMPTY, *jail.writable.values()):
            path.touch()
        # Sockets, since unlike descriptors they close when dropped, and may be closed twice.
        self._lifeline, lifeline = socket.socketpair()
        log, output = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._log = open(log, "rb", buffering=0)  # noqa: SIM115
        with lifeline, open(output, "wb"):
            theirs = lifeline.fileno(), output
            self.pid = linux.fork("sandbox-monitor", lambda: keep(jail, enter, *theirs), theirs)
        self._user = jailed_user(self.pid)

    def call(self, method: str, path: str, **body: Any) -> None:
        if self._api is None:
            self._api = Api(self._await_api())
        self._api.call(method, path, body, self._patience)

    def _await_api(self) -> socket.socket:
        deadline = time.monotonic() + self._patience
        while True:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return sockets.connect(self._jail.ports / API)
            self._wait([], deadline, _POLL)

    def _wait(self, others: list[Any], deadline: float, most: float) -> bool:
        """Whether one of ``others`` became readable in ``most`` seconds. Raises if waiting is in vain."""
        poller = select.poll()
        for each in (self._lifeline, *others):
            poller.register(each, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(most * 1000)}
        if ready - {self._lifeline.fileno()}:
            return True
        if ready:
            raise SandboxError("Firecracker has exited.")
        if time.monotonic() > deadline:
            raise SandboxError(f"The microVM did not start in {self._patience:g} s.")
        return False

    def boot(self, layers: list[Path], cpus: int, memory_mib: int) -> None:
        """Start Linux from the first of ``layers``, which are in the jail under their own names."""
        self.call("PUT", "/machine-config", vcpu_count=cpus, mem_size_mib=memory_mib, track_dirty_pages=True)
        initrd = {"initrd_path": "initrd"} if self._jail.runtime.initrd else {}
        self.call("PUT", "/boot-source", kernel_image_path="kernel", boot_args=_BOOT, **initrd)
        # The guest names drives in this order: vda, vdb and so on.
        drives = [(layer.name.replace("-", "_"), layer.name) for layer in layers]
        drives.insert(1, (SCRATCH, f"{PORTS}/{EMPTY}"))
        for name, path in drives:
            drive = {"drive_id": name, "path_on_host": path, "is_read_only": name != SCRATCH}
            self.call("PUT", f"/drives/{name}", is_root_device=False, **drive)
        self.call("PUT", "/vsock", guest_cid=3, uds_path=f"{PORTS}/host")
        # With no size of its own, the balloon only ever takes memory that the guest has freed.
        how = SETTINGS if self.needs_steering() else {"free_page_reporting": True}
        self.call("PUT", "/balloon", amount_mib=0, deflate_on_oom=True, **how)
        self.call("PUT", "/actions", action_type="InstanceStart")

    def save(self) -> None:
        """Stop the guest for good, and write it to the jail's files ``SAVED``."""
        self.call("PATCH", "/vm", state="Paused")
        # The difference from an empty machine: a whole snapshot, in a sparse file.
        self.call(
            "PUT", "/snapshot/create", snapshot_type="Diff", snapshot_path="state", mem_file_path="memory"
        )
        for name in SAVED:
            os.chown(self._jail.writable[name], os.geteuid(), os.getegid())
            # A jailed VMM is another user. The folder keeps everyone else out.
            self._jail.writable[name].chmod(0o444)

    def save_running(self, state: str, memory: str) -> None:
        """Write the pages that have changed into the jail's file ``memory``. This cuts each vsock stream.

        It holds no descriptor of this object's, so a forked child may call it, and be killed at any time.
        """
        files = {"snapshot_path": state, "mem_file_path": memory}
        with closing(self._another_api()) as api:
            time.sleep(_SETTLE)
            api.call("PATCH", "/vm", {"state": "Paused"}, self._patience)
            try:
                api.call("PUT", "/snapshot/create", {"snapshot_type": "Diff", **files}, _SAVE_PATIENCE)
            finally:
                self.resume()

    def resume(self) -> None:
        """Let the guest run, if it is paused. A new connection is served after all that came before it."""
        with closing(self._another_api()) as api:
            api.call("PATCH", "/vm", {"state": "Resumed"}, self._patience)

    def _another_api(self) -> Api:
        """A guest has run by now, so follow no link that a subverted VMM put in the socket's place."""
        with ExitStack() as opened:
            fd = os.open(self._jail.ports / API, os.O_PATH | os.O_NOFOLLOW)
            opened.callback(os.close, fd)
            if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                raise SandboxError("Firecracker's API is no longer a socket.")
            return Api(sockets.connect(Path(f"/proc/self/fd/{fd}")))

    def load(self) -> None:
        """Restore the guest from the jail's files ``SAVED``, and let it run."""
        memory = {"backend_type": "File", "backend_path": "memory"}
        request = {"snapshot_path": "state", "mem_backend": memory, "resume_vm": True}
        # Firecracker ends if a load fails, but not if it does not know a field. This one is from 1.13.
        try:
            self.call("PUT", "/snapshot/load", **request, track_dirty_pages=True)
        except Refused as refusal:
            try:
                self.call("PUT", "/snapshot/load", **request, enable_diff_snapshots=True)
            except SandboxError as error:
                raise SandboxError(f"{refusal} On a second try: {error}") from None
        if self._user:  # It has made its sockets: from now on it can make no file on the host.
            os.chown(self._jail.ports, 0, 0)
            self._jail.ports.chmod(0o711)

    def needs_steering(self) -> bool:
        """Whether the balloon takes nothing unless ``steer_balloon`` is called."""
        return not versions_of(self._jail.runtime).reports_free_pages

    def steer_balloon(self, figures: socket.socket) -> None:
        """Call after ``load``. It hands ``figures`` to a child process, which ends when the VMM does."""

        def main() -> None:
            self._enter()
            Balloon(api, Path(f"/proc/{api.server_pid()}"), figures).run()

        with figures, closing(self._another_api()) as api:
            linux.fork("sandbox-balloon", main, [api.fileno(), figures.fileno()])

    def accept(self, listener: socket.socket) -> socket.socket:
        """Wait for the guest to dial, and close the listener: nothing else in the guest can follow."""
        deadline = time.monotonic() + self._patience
        with listener:
            while not self._wait([listener], deadline, 1.0):
                pass
            return listener.accept()[0]

    def await_words(self, words: bytes) -> None:
        """Wait until the guest has printed ``words`` on its console."""
        deadline = time.monotonic() + self._patience
        while not self.has_said(words):
            self._wait([], deadline, 0.02)

    def has_said(self, words: bytes) -> bool:
        return words in self._read_log()

    def lend(self, file: Path, name: str) -> str:
        """Let the running VMM write to ``file``. Returns its path in the jail."""
        if self._user:
            os.chown(file, self._user, self._user)
        (self._jail.ports / name).unlink(missing_ok=True)
        os.link(file, self._jail.ports / name)
        return f"{PORTS}/{name}"

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """End the VMM after the block, and add its last words to a failure."""
        try:
            yield
        except SandboxError as error:
            raise SandboxError(f"{error} {self.diagnosis()}".strip()) from error
        finally:
            self.kill()
            os.waitpid(self.pid, 0)
            self._lifeline.close()
            self._log.close()
            if self._api:
                self._api.close()

    def _read_log(self) -> bytes:
        self._said = (self._said + (self._log.read(_MAX_LOG) or b""))[-_MAX_LOG:]
        return self._said

    def diagnosis(self) -> str:
        """The end of the console, less Linux's register dumps and the times. The guest wrote some of it."""
        text = _TRACE.sub("", self._read_log().decode(errors="replace"))
        return "".join(filter(str.isprintable, " ".join(text.split())))[-_MAX_DIAGNOSIS:]
