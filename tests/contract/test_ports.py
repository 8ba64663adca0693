"""An open port carries HTTP and WebSockets on every backend, with no host allowed."""

import hashlib
import os
from contextlib import closing

from kernel_provisioner import Port, Sandbox
from tests.gates.ports.clients import SERVER, client, is_listening, open_socket
from tests.kernels import PATIENCE

SIZE = 1 << 20
ADDRESSES = {8001: "127.0.0.1", 8002: "0.0.0.0", 8003: "127.0.0.7"}


def test_a_server_is_reached_wherever_it_is_bound_and_closes_with_the_sandbox(sandbox_home):
    with Sandbox(ports="any", cell_timeout=PATIENCE) as box, client() as web:
        assert box.run(f"{SERVER}\nfor each in {ADDRESSES}.items(): serve(*each)").ok
        assert box.ports() == [Port(port, "kernel", False) for port in ADDRESSES]
        for port in ADDRESSES:
            url = box.forward(port).url
            assert web.get(url).json()["headers"]["Host"] == f"localhost:{port}"
        data = os.urandom(SIZE)
        assert web.post(url, content=data).json()["body"] == hashlib.sha256(data).hexdigest()
        assert web.get(f"{url}bytes/{SIZE}").content == bytes(range(256)) * (SIZE // 256)
        with closing(open_socket(url)) as echo:
            echo.send_binary(data[: SIZE // 4])
            assert echo.recv() == data[: SIZE // 4]
        nothing = web.get(box.forward(8009).url)
        assert (nothing.status_code, nothing.text[:28]) == (502, "Nothing listens on port 8009")
    assert not is_listening(url)
