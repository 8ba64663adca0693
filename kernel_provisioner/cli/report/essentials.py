"""The main promises of a sandbox, tried one after another in a single one."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ... import audit
from ...api.blocking import Sandbox
from ...api.results import Result
from ...client.state import state_home
from ...control import sandboxes
from ...errors import Code, SandboxError
from ...policy.hosts import HOST_LOOPBACK
from ...protocol.control import Status
from .public_text import explain
from .steps import Step

VARIABLE = "JUPYTER_SANDBOX_REPORT_MARKER"  # It is set while a report runs, and must not enter a sandbox.

_PATIENCE = 120.0  # Seconds for a cell, on a slow machine.
_MEMORY = 512 << 20
_FREED = 160 << 20
_NOISE = 8 << 20
_GIVING_BACK = 60.0  # Seconds. Linux reports its free pages over about half of that.

_ATTEMPT = """
def attempt(action):
    try:
        action()
    except OSError:
        return False
    return True
"""


class NotStarted(SandboxError):
    pass


class _NotTried(Exception):
    pass


def run(backend: str, python: str, folder: Path) -> Iterator[Step]:
    """Raises NotStarted if there is no sandbox to try."""
    project = folder / "project"
    project.mkdir()
    (project / ".env").write_text("hidden")
    (project / ".bashrc").write_text("protected")
    limits: dict[str, Any] = {"memory": _MEMORY, "cell_timeout": _PATIENCE, "pool_size": 0, "preload": "off"}
    began = time.monotonic()
    try:
        box = Sandbox(project, python=python, isolation=backend, project_mode="rw", **limits)
    except Exception as error:
        raise NotStarted(explain(error)) from None
    with closing(box):
        if sandboxes.get(box.id).status.isolation != backend:
            raise NotStarted("The administrator's ceiling does not allow it.", code=Code.REFUSED)
        yield Step(backend, "start", "ok", figures=_since(began))
        trial = _Trial(box, project)
        checks: dict[str, Callable[[], str | None]] = {
            "isolation": trial.isolation,
            "project": trial.sharing,
            "protected files": trial.protection,
            "network": trial.network,
            "undo": trial.undo,
            "time limit": trial.time_limit,
            "interrupt": trial.interrupt,
            "memory given back": trial.giving_back,
            "checkpoint and rewind": trial.rewind,
            "memory limit": trial.memory_limit,
            "restart": trial.restart,
            "audit log": trial.audit_log,
        }
        for name, check in checks.items():
            began = time.monotonic()
            try:
                yield Step(backend, name, "ok", check() or "", _since(began))
            except _NotTried as why:
                yield Step(backend, name, "warn", f"Not tried. {why}")
            except Exception as error:
                yield Step(backend, name, "fail", explain(error), _since(began))
                with suppress(SandboxError):  # The next check says so.
                    box.restart()


def _since(began: float) -> dict[str, float | list[float]]:
    return {"seconds": round(time.monotonic() - began, 2)}


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise SandboxError(otherwise)


def _expect_error(result: Result, name: str) -> None:
    ending = f"{result.error.name}: {result.error.value}" if result.error else "no error"
    _expect(result.error and result.error.name == name, f"The cell should end in {name}, and had {ending}")


class _Trial:
    def __init__(self, box: Sandbox, project: Path) -> None:
        self._box, self._project = box, project

    def _run(self, code: str) -> Result:
        result = self._box.run(code)
        if result.error:
            raise SandboxError(f"A cell ended in {result.error.name}: {result.error.value}")
        return result

    def _is_true(self, code: str) -> bool:
        """The code's last expression. It may use ``os``, ``socket`` and ``attempt``."""
        answer = self._run(f"import os, socket{_ATTEMPT}{code}").text
        _expect(answer in ("True", "False"), "A cell gave no answer.")
        return answer == "True"

    def _status(self) -> Status:
        return sandboxes.get(self._box.id).status

    def _need_writes(self) -> None:
        if self._status().project_mode != "rw":
            raise _NotTried("The administrator allows no changes to a project.")

    def isolation(self) -> None:
        outside, marker = self._project.with_name("outside"), os.environ[VARIABLE]
        outside.write_text("host")
        (self._project / "link").symlink_to(outside)
        for path in (outside, "link", "../outside", state_home() / "logs"):
            _expect(not self._is_true(f"os.path.exists({str(path)!r})"), "A cell sees a file of the host's.")
        self._is_true(f"attempt(lambda: open({str(outside)!r}, 'w').close())")
        _expect(outside.read_text() == "host", "A cell changed a file outside its project.")
        seen = self._box.shell("env; cat /proc/[0-9]*/environ").stdout
        _expect("PATH=" in seen, "A command did not run.")
        _expect(marker not in seen, "A cell sees the host's environment.")

    def sharing(self) -> None:
        self._need_writes()
        (self._project / "from-host").write_text("one")
        self._run("with open('from-cell', 'w') as file: file.write(open('from-host').read() + ' two')")
        _expect((self._project / "from-cell").read_text() == "one two", "The host does not see a change.")

    def protection(self) -> None:
        self._need_writes()
        _expect(self._is_true("open('.bashrc').read() == 'protected'"), "A protected file cannot be read.")
        for change in ("open('.bashrc', 'w')", "os.remove('.bashrc')", "os.mkdir('.vscode')"):
            _expect(not self._is_true(f"attempt(lambda: {change})"), "A cell may change a protected file.")
        _expect((self._project / ".bashrc").read_text() == "protected", "A protected file has changed.")
        _expect(not self._is_true("attempt(lambda: open('.env'))"), "A cell can read a hidden file.")

    def network(self) -> None:
        """All that it ever dials is a listener of its own, on this machine's loopback."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]

            def reaches(host: str, patience: float) -> bool:
                self._is_true(f"attempt(lambda: socket.create_connection(({host!r}, {port}), 30).close())")
                server.settimeout(patience)
                with suppress(TimeoutError):
                    server.accept()[0].close()
                    return True
                return False

            for host in ("127.0.0.1", HOST_LOOPBACK):
                _expect(not reaches(host, 0.2), "A cell reached a server that no rule allows.")
            try:
                self._box.allow(f"{HOST_LOOPBACK}:{port}")
            except SandboxError as error:
                # A denial shows nothing unless the same connection works once it is allowed.
                raise _NotTried(error) from None
            _expect(reaches(HOST_LOOPBACK, _PATIENCE / 4), "A cell cannot reach a server that is allowed.")

    def undo(self) -> None:
        self._need_writes()
        kept, made = self._project / "kept", self._project / "made"
        kept.write_text("before")
        cell = self._run("import os; os.remove('kept'); open('made', 'w').close()").cell
        _expect(cell and made.exists() and not kept.exists(), "The host does not see a change.")
        self._box.undo(cell or 0)
        _expect(
            kept.exists() and kept.read_text() == "before" and not made.exists(), "A change was not undone."
        )

    def time_limit(self) -> None:
        self._run("kept = 7")
        _expect_error(self._box.run("while True: pass", timeout=1), "CellTimeout")
        _expect(self._is_true("kept == 7"), "The variables were lost.")

    def interrupt(self) -> None:
        code = "import time; print(flush=True); time.sleep(3600)"
        _expect_error(self._box.run(code, on_stdout=lambda _: self._box.interrupt()), "KeyboardInterrupt")

    def giving_back(self) -> str:
        self._run(f"block = b'x' * {_FREED}")
        held = self._status().memory
        self._run("del block")
        deadline = time.monotonic() + _GIVING_BACK
        while (returned := held - self._status().memory) < _FREED // 2 and time.monotonic() < deadline:
            time.sleep(0.2)
        text = f"A cell freed {_FREED >> 20} MiB, and the host had {max(returned, 0) >> 20} MiB back."
        _expect(returned >= _FREED // 2, text)
        return text

    def rewind(self) -> None:
        self._need_writes()
        if self._status().isolation == "container":
            raise _NotTried("A container has no checkpoints.")
        # A microVM's second save writes only the pages that have changed, here some that it has given back.
        self._run(f"import os, zlib; first = os.urandom({_NOISE})")
        self._box.checkpoint()
        checksum = "zlib.crc32(second, zlib.crc32(first))"
        before = self._run(f"second = os.urandom({_NOISE}); {checksum}").text
        point = self._box.checkpoint()
        self._run("first = second = b''; open('later', 'w').close()")
        self._box.rewind(point)
        _expect(self._is_true(f"{checksum} == {before}"), "A variable did not come back.")
        _expect(not (self._project / "later").exists(), "A later change was not undone.")

    def memory_limit(self) -> None:
        # It has an end, in case the limit does not hold. Without a cgroup, the warden needs time to notice.
        count = _MEMORY * 3 // 2 >> 24
        code = f"import time; blocks = [b'x' * (1 << 24) for _ in range({count})]; time.sleep(10)"
        try:
            _expect_error(self._box.run(code), "SandboxOutOfMemory")
        finally:
            self._box.restart()

    def restart(self) -> None:
        self._run("import os; kept = 7\nwith open('/tmp/before-restart', 'w') as file: file.write('scratch')")
        self._box.restart()
        _expect(self._is_true("'kept' not in globals()"), "A variable outlasted the restart.")
        _expect(self._is_true("open('/tmp/before-restart').read() == 'scratch'"), "Scratch space was lost.")

    def audit_log(self) -> str:
        events = self._box.shell(["/bin/echo", "logged"]).events
        _expect(["/bin/echo", "logged"] in [each.get("argv") for each in events], "A command was not logged.")
        self._box.close()
        verdict = audit.verify(state_home(), self._box.id)
        _expect(verdict.status == "intact", verdict.text)
        return verdict.text
