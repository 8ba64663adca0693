"""What answers for a kernel whose restart could not start a sandbox."""

from contextlib import ExitStack

import zmq
from jupyter_client.session import DELIM, Session

from kernel_provisioner.client.endpoints import PORT_NAMES, Endpoints
from kernel_provisioner.client.stand_in import StandIn


def test_it_outlasts_broken_messages_and_runs_no_cell(tmp_path):
    session, code = Session(key=b"key"), f"open({str(tmp_path / 'ran')!r}, 'w')"
    with ExitStack() as stack:
        endpoints = Endpoints("tcp", "127.0.0.1", dict.fromkeys(PORT_NAMES, 0))
        stack.callback(endpoints.close)
        stack.callback(StandIn(endpoints, session, "A key is misspelt.").stop)
        shell = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        shell.linger = 0
        shell.connect(endpoints.served[0].url)
        for broken in ([b""], [DELIM], [DELIM, b"signature"]):
            shell.send_multipart(broken)
        session.send(shell, "execute_request", {"code": code})
        assert shell.poll(30_000)
        assert "A key is misspelt." in session.recv(shell)[1]["content"]["evalue"]
    assert not (tmp_path / "ran").exists()
