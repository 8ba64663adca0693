"""The rest of the product on a microVM: the network gate, and the choice that `auto` makes."""

import pytest

from kernel_provisioner.backends.choice import PROVISIONAL
from tests.kernels import PATIENCE, eventually
from tests.network.servers import Server, echo


@pytest.fixture
def server():
    server = Server(echo)
    yield server
    server.close()


def isolation_of(kernel):
    return [each["isolation"] for each in kernel.records("sandbox") if each["event"] == "start"]


def test_auto_gives_a_ready_microvm_whose_network_is_the_gate(start, server):
    start().stop()
    kernel = start(isolation="auto", allow_hosts=[f"host.internal:{server.port}"])
    assert isolation_of(kernel) == ["microvm"]
    assert kernel.run("import socket; socket.create_connection(('denied.invalid', 443))").error == "gaierror"
    talk = f"s = socket.create_connection(('host.internal', {server.port})); s.sendall(b'hello')\n"
    assert b"hello" in kernel.value(talk + "s.shutdown(socket.SHUT_WR); s.makefile('rb').read()")


@pytest.mark.slow
def test_a_damaged_snapshot_is_rebuilt_while_auto_starts_on_gvisor(start, sandbox_home):
    start().stop()
    (memory,) = sandbox_home.glob("snapshots/microvm-*/*/memory")
    memory.chmod(0o644)
    with open(memory, "r+b") as file:
        file.write(b"damage")

    first = start(isolation="auto")
    assert PROVISIONAL in first.run("x = 1").stderr
    eventually(lambda: not memory.exists() and list(memory.parent.parent.glob("*/manifest")), 3 * PATIENCE)
    assert isolation_of(start(isolation="auto")) == ["microvm"]
    first.restart()
    assert isolation_of(first) == ["gvisor", "gvisor"]
