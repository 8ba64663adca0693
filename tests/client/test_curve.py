"""Jupyter's ``transport_encryption``."""

import json
import os
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq
from jupyter_client.session import Session

from kernel_provisioner.client.curve import Keys
from kernel_provisioner.client.endpoints import PORT_NAMES, Endpoints
from kernel_provisioner.client.stand_in import StandIn
from kernel_provisioner.errors import SandboxError
from tests.kernels import PATIENCE, Kernel, eventually, manager_for


def mechanisms(manager):
    """What each of the kernel's sockets offers a stranger."""
    found = set()
    for port in (getattr(manager, name) for name in PORT_NAMES):
        is_tcp = manager.transport == "tcp"
        with socket.socket(socket.AF_INET if is_tcp else socket.AF_UNIX) as stranger:
            stranger.settimeout(PATIENCE)
            stranger.connect((manager.ip, port) if is_tcp else f"{manager.ip}-{port}")
            stranger.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00")
            found.add(stranger.makefile("rb").read(32)[12:].rstrip(b"\0"))
    return found


def relays():
    return [each for each in threading.enumerate() if each.name == "jupyter-sandbox curve"]


@pytest.mark.parametrize(("mode", "transport"), [("required", "tcp"), ("auto", "ipc")])
def test_every_channel_is_encrypted_and_works(sandbox_home, project, tmp_path, mode, transport):
    address = {"ip": str(tmp_path / "k")} if transport == "ipc" else {}
    manager = manager_for({}, transport=transport, **address)
    kernel = Kernel(manager, project, transport_encryption=mode)
    try:
        assert mechanisms(manager) == {b"CURVE"}
        written = json.loads(Path(manager.connection_file).read_text())
        assert written["curve_publickey"] == manager.curve_publickey.decode()

        asking = kernel.client.execute("answer = input()", allow_stdin=True)
        kernel.client.get_stdin_msg(timeout=PATIENCE)
        kernel.client.input("typed")
        assert kernel.result(asking).error is None and kernel.value("answer") == "typed"
        assert kernel.client.hb_channel.is_beating()

        # The client reads nothing until the reply, and these are more than ZeroMQ holds by default.
        flood = kernel.run("for n in range(3000): display({'text/plain': f'{n:>5000}'}, raw=True)")
        assert [int(each["data"]["text/plain"]) for each in flood.of("display_data")] == list(range(3000))

        kernel.restart()
        assert mechanisms(manager) == {b"CURVE"} and kernel.raises("answer") == "NameError"
        assert manager.curve_publickey.decode() == written["curve_publickey"]

        # A restart begins with a request to shut down, which must not be kept for the next sandbox.
        kernel.client.execute("import os; os._exit(1)")
        eventually(lambda: not manager.is_alive())
        kernel.restart()
        kernel.client.control_channel.send(kernel.client.session.msg("kernel_info_request"))
        assert kernel.client.get_control_msg(timeout=PATIENCE)["content"]["status"] == "ok"
        assert kernel.value("6 * 7") == 42 and kernel.status()["state"] == "idle"
    finally:
        kernel.stop(now=False)
    eventually(lambda: not relays())


def test_two_clients_get_their_own_replies_and_nothing_is_left_open():
    keys, session = Keys(*zmq.curve_keypair()), Session(key=b"key")
    before = len(os.listdir("/proc/self/fd"))
    with ExitStack() as stack:
        endpoints = Endpoints("tcp", "127.0.0.1", dict.fromkeys(PORT_NAMES, 0), keys)
        stack.callback(endpoints.close)
        stack.callback(StandIn(endpoints, session, "A key is misspelt.").stop)
        endpoints.start_relay()
        # The sockets that carry plain text have no name by which another program could reach them.
        assert not any(os.path.exists(each.getsockname()) for each in endpoints.listeners)
        assert all(each.getsockname().startswith("/") for each in endpoints.listeners)
        context = stack.enter_context(zmq.Context())
        shells = [stack.enter_context(context.socket(zmq.DEALER)) for _ in range(2)]
        asked = []
        for shell in shells:
            shell.curve_publickey, shell.curve_secretkey = zmq.curve_keypair()
            shell.linger, shell.curve_serverkey = 0, keys.public
            shell.connect(f"tcp://127.0.0.1:{endpoints.ports['shell_port']}")
            asked.append(session.send(shell, "execute_request", {"code": ""})["msg_id"])
        assert all(shell.poll(PATIENCE * 1000) for shell in shells)
        assert [session.recv(shell)[1]["parent_header"]["msg_id"] for shell in shells] == asked
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("secret", [None, b"short", b"b" * 40, b"\\" * 40])
def test_keys_that_cannot_be_used_start_nothing(sandbox_home, project, secret):
    manager = manager_for({})
    manager.curve_publickey, manager.curve_secretkey = b"a" * 40, secret
    with pytest.raises(SandboxError, match="not a pair"):
        manager.start_kernel(cwd=str(project))
    assert not relays()
