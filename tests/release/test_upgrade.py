"""Processes of the first release that are still running after an upgrade. The tests play their messages."""

import json
import socket
import sys
import threading
from contextlib import closing, suppress

import pytest

from kernel_provisioner.ipc import addresses, sockets
from tests.kernels import PATIENCE, command
from tests.wire import RawLink

STATUS = {
    **{"event": "done", "id": "old-kernel", "state": "idle", "isolation": "gvisor", "project": "/work"},
    **{"pid": 1, "memory": 1 << 26, "cpu_seconds": 0.5, "reason": None, "project_mode": "rw"},
    **{"notebook": None, "profile": "notebook", "started": 1.5, "cell": None, "memory_limit": 1 << 30},
    **{"cpu": 0.0, "cpu_limit": 2, "processes": 2, "processes_limit": 512, "disk": 0, "disk_limit": None},
    **{"time_left": None, "task_left": None, "cell_left": None, "allow_hosts": [], "ceilings": {}},
    **{"boot": "snapshot", "gpus": [], "weaker": []},
}


@pytest.fixture
def old_warden(sandbox_home, tmp_path, monkeypatch):
    """Gives the replies of a warden by operation, which a test may change, and the requests that it got."""
    monkeypatch.setenv("JUPYTER_SANDBOX_HOME", str(tmp_path))
    (folder := tmp_path / "run/old/sandboxes/one").mkdir(parents=True)
    (folder / "kernel-id").write_text(STATUS["id"])
    allowed = {"event": "done", "id": STATUS["id"], "allow_hosts": ["example.org"]}
    replies, asked = {"status": STATUS, "kill": {"event": "done"}, "allow": allowed}, []

    def serve():
        with suppress(OSError):
            while True:
                with closing(RawLink(listener.accept()[0])) as link:
                    asked.append(link.receive(PATIENCE))
                    link.send(replies[asked[-1]["op"]])

    with sockets.listen(folder / "warden") as listener:
        listener.setblocking(True)
        (thread := threading.Thread(target=serve)).start()
        yield replies, asked
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def test_commands_still_reach_an_old_warden(old_warden):
    shown = json.loads(command("ps", "--json").stdout) | {"event": "done", "ceilings": {}}
    assert {name: shown[name] for name in STATUS} == STATUS  # Later releases add fields.
    assert command("allow", "old", "example.org").returncode == command("kill", "last").returncode == 0
    changes = [each for each in old_warden[1] if each["op"] != "status"]
    assert changes == [{"op": "allow", "host": "example.org"}, {"op": "kill"}]


def test_a_reply_that_cannot_be_read_says_what_to_do(old_warden):
    old_warden[0]["status"] = {"event": "done", "id": STATUS["id"]}
    result = command("kill", "old")
    assert result.returncode == 1 and "was upgraded" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("message", [{"op": "expect"}, {"op": "launch", "order": {}, "claim": {}}])
def test_an_old_client_is_told_to_restart(kernel, sandbox_home, message):
    with closing(RawLink(sockets.connect(addresses.own_supervisor(sandbox_home) / "socket"))) as link:
        link.send(message, [sys.__stderr__.fileno()] * 5 * (message["op"] == "launch"))
        reply = link.receive(PATIENCE)
    assert reply["event"] == "failed" and "was upgraded" in reply["text"]
    assert kernel.value("1") == 1
