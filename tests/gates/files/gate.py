"""A files gate for tests: the real process, with the test in the warden's place."""

import os
import queue
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from kernel_provisioner.gates import files
from kernel_provisioner.ipc import sockets
from kernel_provisioner.ipc.link import LinkClosed
from kernel_provisioner.policy import Policy
from kernel_provisioner.system import linux
from tests.wire import RawLink

OWNER = [1000, 1000]
WAIT = 60


def plant(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def refused(call, *arguments, **options):
    with pytest.raises(PermissionError):
        call(*arguments, **options)


def snapshot(folder):
    """The mode and contents of all that lies in a folder."""

    def contents(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    paths = [Path(above, name) for above, folders, files in os.walk(folder) for name in folders + files]
    return {str(path.relative_to(folder)): (path.lstat().st_mode, contents(path)) for path in paths}


class Gate:
    def __init__(self, base, name="kernel", before=lambda: None):
        self.base, self.name = base, name
        self.project, self.scratch, self.state = base / "project", base / f"scratch-{name}", base / "state"
        self.store = self.state / "undo" / name
        for folder in (self.project, self.scratch, self.state):
            folder.mkdir(exist_ok=True)
        self.link, theirs = RawLink.pair()
        self.pid = linux.fork("files", lambda: before() or files.run(theirs.socket), keep=[theirs.fileno()])
        theirs.close()
        self.events, self._answers = [], queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._holder = self.listening_at = None

    def _read(self):
        try:
            while True:
                message = self.link.receive()
                is_answer = message["event"] in ("done", "failed")
                (self._answers.put if is_answer else self.events.append)(message)
        except LinkClosed:
            self._answers.put({"event": "gone"})

    def ask(self, op, fds=(), expect="done", **fields):
        self.link.send({"op": op, **fields}, fds)
        answer = self._answers.get(timeout=WAIT)
        assert answer["event"] == expect, answer
        return answer

    def mount(self):
        """Mount it in a private namespace, which ends with its one process, and reach it through /proc."""
        point = self.base / f"mount-{self.name}"
        point.mkdir(exist_ok=True)
        ours, theirs = RawLink.pair()

        def hold():
            linux.enter_namespaces()
            fd = os.open("/dev/fuse", os.O_RDWR)
            options = f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other,max_read=1048576"
            linux.mount("gate", point, "fuse", linux.MS_NOSUID | linux.MS_NODEV, options)
            theirs.send({}, [fd])
            os.close(fd)
            signal.pause()

        self._holder = linux.fork("mount", hold, keep=[theirs.fileno()])
        theirs.close()
        (fd,) = ours.receive(WAIT)["fds"]
        ours.close()
        self.ask(
            "attach_files",
            [fd],
            kind="device",
            owner=[os.getuid(), os.getgid()] if os.getuid() == 0 else [0, 0],
        )
        os.close(fd)
        self.point = point
        self.root = Path(f"/proc/{self._holder}/root{point}")
        self.inside, self.tmp = self.root / "project", self.root / "tmp"
        return self

    def shell(self, script, check=True):
        """Run a script in the mount's namespace, in the project."""
        enter = [
            "nsenter",
            f"--target={self._holder}",
            "--mount",
            *(["--user", "--preserve-credentials"] * bool(os.getuid())),
        ]
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.point / "tmp"),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        for role in ("AUTHOR", "COMMITTER"):
            environment |= {f"GIT_{role}_NAME": "Ada", f"GIT_{role}_EMAIL": "ada@example.org"}
        command = [*enter, "sh", "-ec", f"cd {self.point}/project\n{script}"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=WAIT)
        assert not check or result.returncode == 0, (result.stdout, result.stderr, self.notes())
        return result

    def listen(self):
        self.listening_at = path = self.base / f"{self.name}.socket"
        path.unlink(missing_ok=True)
        with sockets.listen(path) as listener:
            self.ask("attach_files", [listener.fileno()], kind="listener", owner=OWNER, path=str(path))
        return self

    def dial(self):
        """Connect as a microVM would. It is attached to a listener first, unless it has one."""
        connection = sockets.connect(self.listening_at or self.listen().listening_at)
        connection.settimeout(WAIT)
        return connection

    def claim(
        self, writable=True, mounts=(), environments=(), growth=0, expect="done", direct=False, **settings
    ):
        def share(name, path, area, writable, target):
            return {
                "name": name,
                "path": str(path),
                "area": area,
                "writable": writable,
                "target": str(target),
            }

        shares = [
            share("project", self.project, "project", writable, "/project"),
            share("tmp", self.scratch, "scratch", True, "/tmp") | {"direct": direct},
            *(share(f"mount{index}", path, "mount", False, path) for index, path in enumerate(mounts)),
        ]
        self.ask(
            "claim_files",
            id=self.name,
            expect=expect,
            tables=settings.pop("tables", ""),
            policy=Policy().to_json() | settings,
            shares={share.pop("name"): share for share in shares},
            environments=[str(path) for path in environments],
            undo=str(self.store),
            state=str(self.state),
            growth=growth,
        )
        return self

    def cell(self, number=None):
        return self.ask("cell", cell=number)

    def records(self, type="file", **wanted):
        self.ask("measure_disk")
        found = [event["fields"] for event in self.events if event.get("type") == type]
        return [fields for fields in found if wanted.items() <= fields.items()]

    def notes(self):
        self.ask("measure_disk")
        return [event["text"] for event in self.events if event["event"] == "note"]

    def stop(self):
        for pid in filter(None, (self.pid, self._holder)):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.pid = self._holder = None
        self._reader.join(WAIT)
        self.link.close()
