"""The network gate over vsock. Its rules are tested in tests/network."""

import os

import trustme

from kernel_provisioner.supervisor import client
from tests.network.servers import Server, Site, echo

ECHO = """
import os, socket, threading
data = bytes(1) + os.urandom(1_000_000)
with socket.create_connection(address) as s:
    threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
    back = s.makefile("rb").read()
back == data
"""


def test_connections_secrets_and_revoking(start, tmp_path):
    authority, value = trustme.CA(), os.urandom(16).hex()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    api, server = Site(certificate=authority.issue_cert("localhost")), Server(echo)
    api_host, echo_host = f"host.internal:{api.port}", f"host.internal:{server.port}"
    kernel = start(
        allow_hosts=[api_host, echo_host],
        secrets={"KEY": {"env": "REAL", "hosts": [api_host]}},
        environ={"REAL": value, "SSL_CERT_FILE": str(tmp_path / "ca.pem")},
    )
    assert kernel.value(f"address = 'host.internal', {server.port}{ECHO}")

    echoed = kernel.run(f"os.popen('curl -sS -H \"X-Key: $KEY\" https://{api_host}/').read()").text
    assert api.requests[0].headers["X-Key"] == value
    assert value not in echoed and kernel.value("os.environ['KEY']") in echoed

    kernel.value("s = socket.create_connection(address)")
    client.request({"op": "revoke", "id": kernel.id, "host": echo_host})
    assert kernel.value("import select; select.select([s], [], []); s.getsockopt(1, socket.SO_ERROR)")
    refused = kernel.run("socket.socket().connect_ex(address)")
    assert refused.text == "111" and f"Blocked {echo_host}" in refused.stderr
    api.close()
    server.close()
