"""The gate, on connections of any protocol: what is allowed, what is recorded, and its limits."""

import os
import socket
import ssl
import threading

import psutil
import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.network import wire
from kernel_provisioner.gates.network.journal import MAX_NOTES

from .client import fetch, secure, session
from .gate import until
from .servers import Proxy, echo, read_all

LOOPBACK = "127.0.0.1:*"
API = "api.example.org"


def test_with_no_rules_nothing_is_resolved_or_dialled(start_gate, serve):
    server, gate = serve(echo), start_gate()
    assert not gate.lookup(API)
    for host in (API, "host.internal", "127.0.0.1"):
        with pytest.raises(ConnectionRefusedError):
            gate.connect(host, server.port)
    assert (gate.resolved(), server.connections) == ([], 0)
    assert [(each["op"], each["verdict"], each["rule"]) for each in gate.records()] == [
        ("lookup", "denied", "default"),
        *[("connect", "denied", "default")] * 3,
    ]
    assert gate.notes()[0] == (
        f"Blocked {API}: it is not in allow_hosts."
        " Allow it in the Sandbox panel, or on the host (--save keeps it) run:"
        f" jupyter sandbox allow abcd1234 {API}"
    )


def test_a_lookup_carries_nothing_out_even_for_an_allowed_name(start_gate):
    gate = start_gate("*.example.org")
    assert gate.lookup("Stolen-Data.example.org")
    assert gate.resolved() == []
    assert gate.record(op="lookup")["host"] == "stolen-data.example.org"


def test_bytes_pass_both_ways_with_a_half_close_and_are_counted(start_gate, serve):
    server = serve(echo)
    gate = start_gate(f"host.internal:{server.port}")
    data = b"\0" + os.urandom(5_000_000)
    with gate.connect("HOST.internal.", server.port) as program:
        threading.Thread(target=lambda: (program.sendall(data), program.shutdown(socket.SHUT_WR))).start()
        assert read_all(program) == data
    last = gate.record(state="closed")
    assert last.items() >= {"host": "host.internal", "port": server.port, "address": "127.0.0.1"}.items()
    assert last["rule"] == f"host.internal:{server.port}" and last["duration"] > 0 and "error" not in last
    assert [sum(each[key] for each in gate.records()) for key in ("sent", "received")] == [len(data)] * 2


def test_an_open_connection_is_recorded_at_once_and_at_each_cell(start_gate, serve):
    server, gate = serve(echo), start_gate("host.internal:*")
    with gate.connect("host.internal", server.port) as program:
        assert [each["state"] for each in gate.records()] == ["open"]
        program.sendall(b"hello")
        assert program.recv(5) == b"hello"
        assert [(each["state"], each["sent"]) for each in gate.records()] == [("open", 0), ("running", 5)]
        gate.ask("close")
        gate.process.join()
    assert until(lambda: gate.events[-1]["fields"].get("error")) == "the sandbox ended"


def test_a_server_may_speak_first(start_gate, serve):
    server = serve(lambda connection: (connection.sendall(b"220 ready\r\n"), echo(connection)))
    with start_gate("host.internal:*").connect("host.internal", server.port) as program:
        assert program.recv(100) == b"220 ready\r\n"
        program.sendall(b"QUIT\r\n")
        assert program.recv(100) == b"QUIT\r\n"


def test_a_name_that_resolves_to_loopback_needs_a_rule_for_that_range(start_gate, serve):
    server = serve(echo)
    gate = start_gate(f"{API}:{server.port}")
    with pytest.raises(ConnectionRefusedError):
        gate.connect(API, server.port)
    assert server.connections == 0
    assert "resolves to 127.0.0.1, which is loopback" in gate.notes()[0]
    assert [each["address"] for each in gate.records() if each["verdict"] == "denied"] == ["127.0.0.1"]
    gate.ask("change_rule", action="allow", host=gate.notes()[0].split()[-1])
    gate.connect(API, server.port).close()


def test_host_internal_is_blocked_at_its_port_so_that_the_remedy_has_it(start_gate, serve):
    server = serve(echo)
    gate = start_gate()
    assert gate.lookup("host.internal")
    with pytest.raises(ConnectionRefusedError):
        gate.connect("host.internal", server.port)
    assert server.connections == 0
    assert gate.notes()[0].endswith(f" host.internal:{server.port}")


def test_a_denied_address_denies_the_names_that_have_it(start_gate, serve):
    server = serve(echo)
    names = {API: ["127.0.0.1", "127.0.0.9"]}
    gate = start_gate(f"{API}:*", LOOPBACK, deny_hosts=("127.0.0.9",), names=names)
    with pytest.raises(ConnectionRefusedError):
        gate.connect(API, server.port)
    assert gate.record(verdict="denied")["rule"] == "127.0.0.9"


def test_the_next_address_is_tried_and_a_failure_is_no_denial(start_gate, serve):
    server = serve(echo)
    gate = start_gate("*.example.org:*", "127.0.0.0/8:*", names={API: ["127.0.0.9", "127.0.0.1"]})
    gate.connect(API, server.port).close()
    with pytest.raises(ConnectionRefusedError):
        gate.connect("gone.example.org", server.port)
    assert gate.record(host="gone.example.org")["verdict"] == "allowed"
    assert "is allowed, but the host cannot reach it: Name or service not known" in gate.notes()[0]


def test_tls_passes_untouched_but_only_for_the_allowed_name(start_gate, site, authority):
    server = site(tls="*.example.org")
    gate = start_gate(f"{API}:*", LOOPBACK)
    assert fetch(gate, API, server.port, tls=True, authority=authority).status == 200
    assert gate.records(op="request") == []
    with pytest.raises((ConnectionError, ssl.SSLError)):
        secure(gate, gate.connect(API, server.port), "other.example.org", authority)
    assert gate.record(verdict="denied")["sent"] == 0


def test_a_denied_name_is_not_reached_by_its_address(start_gate, site, authority):
    server, plain = site(tls=API), site()
    gate = start_gate(LOOPBACK, deny_hosts=(API,))
    with pytest.raises((ConnectionError, ssl.SSLError)):
        secure(gate, gate.connect("127.0.0.1", server.port), API, authority)
    assert fetch(gate, "127.0.0.1", plain.port, headers={"Host": API}).status == 403
    assert fetch(gate, "127.0.0.1", plain.port, headers={"Host": "other.example.org"}).status == 200


def test_http_that_is_dribbled_to_look_like_something_else_is_stopped(start_gate, serve):
    server, gate = serve(echo), start_gate("host.internal:*")
    with gate.connect("host.internal", server.port) as program:
        for piece in (b"\r\n", b"FETCH / HT"):
            program.sendall(piece)
            assert program.recv(100) == piece
        program.sendall(b"TP/1.1\r\nHost: other.example.org\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            program.recv(100)


@pytest.mark.parametrize("start", [b"\x16\x03\x09", b"\x15\x03\x01\0\2\1\x5a\x16\x03\x01"])
def test_tls_that_is_spelled_to_look_like_something_else_is_stopped(start_gate, serve, start):
    outgoing = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, False, "a.example")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    hello = start + outgoing.read()[3:]
    server, gate = serve(echo), start_gate("host.internal:*")
    with gate.connect("host.internal", server.port) as program:
        program.sendall(hello[:20])
        assert program.recv(100) == hello[:20]
        program.sendall(hello[20:])
        with pytest.raises(ConnectionResetError):
            program.recv(100)
    assert "starts TLS" in gate.record(verdict="denied")["error"]


def test_a_database_may_be_asked_about_http(start_gate, serve):
    server, gate = serve(echo), start_gate("host.internal:*")
    opening, query = b"\0\0\0\x08\0\3\0\0", b"Q\0\0\0\x30select 1 where line = 'GET / HTTP/1.1'\0"
    for pieces in ([opening, query], [opening + query], [b"\x16\0\0\0", bytes(50)]):
        with gate.connect("host.internal", server.port) as program:
            for piece in pieces:
                program.sendall(piece)
                assert program.recv(100) == piece


def test_denying_the_hosts_loopback_denies_it_by_address_and_by_any_name(start_gate, serve):
    server = serve(echo)
    gate = start_gate(f"{API}:*", LOOPBACK, deny_hosts=(f"host.internal:{server.port}",))
    for host in ("127.0.0.1", API):
        with pytest.raises(ConnectionRefusedError):
            gate.connect(host, server.port)
    gate.connect(API, serve(echo).port).close()


@pytest.mark.parametrize("opening", [b"\x16\x03\x01\x00\x04\x02\0\0\0", b"\x16\x03\x01\x40\x00stalled"])
def test_a_bad_or_stalled_client_hello_goes_nowhere(start_gate, serve, opening):
    server, gate = serve(echo), start_gate("host.internal:*", limits={"connection.OPENING": 0.2})
    with gate.connect("host.internal", server.port) as program, pytest.raises(ConnectionResetError):
        program.sendall(opening)
        program.recv(100)
    assert gate.record(verdict="denied")["sent"] == 0


def test_revoke_closes_the_connections_that_lose_their_rule_and_no_others(start_gate, serve):
    one, other, gate = serve(echo), serve(echo), start_gate()
    for server in (one, other):
        answer = gate.ask("change_rule", action="allow", host=f"http://host.internal:{server.port}/")
    assert answer["allow_hosts"] == [f"host.internal:{one.port}", f"host.internal:{other.port}"]
    with gate.connect("host.internal", one.port) as cut, gate.connect("host.internal", other.port) as kept:
        gate.ask("change_rule", action="revoke", host=f"host.internal:{one.port}")
        with pytest.raises(ConnectionResetError):
            cut.recv(1)
        kept.sendall(b"still")
        assert kept.recv(5) == b"still"
    with pytest.raises(ConnectionRefusedError):
        gate.connect("host.internal", one.port)
    with pytest.raises(SandboxError, match="public suffix"):
        gate.ask("change_rule", action="allow", host="*.com")


def test_a_connection_does_not_keep_the_freedom_of_a_rule_that_came_and_went(start_gate, site):
    server, gate = site(), start_gate("GET host.internal:*")
    client = session(gate, "host.internal", server.port)
    gate.ask("change_rule", action="allow", host="PUT host.internal:*")
    client.request("PUT", "/")
    assert b"PUT" in client.getresponse().read() and len(server.requests) == 1
    gate.ask("change_rule", action="revoke", host="PUT host.internal:*")
    with client.sock, pytest.raises(ConnectionResetError):
        client.sock.recv(1)


def test_revoking_a_range_closes_the_names_that_needed_it(start_gate, serve):
    server, gate = serve(echo), start_gate(f"{API}:*", LOOPBACK)
    with gate.connect(API, server.port) as program, pytest.raises(ConnectionResetError):
        gate.ask("change_rule", action="revoke", host="127.0.0.1")
        program.recv(1)


@pytest.mark.parametrize(
    "line",
    [
        b'{"op": "allow", "host": "example.org"}\n',
        b'{"op": "connect", "host": "host.internal", "port": 65536}\n',
        b"[" * 2000 + b"\n",
        b"x" * (wire.MAX_REQUEST + 1),
    ],
    ids=["allow", "port", "deep", "long"],
)
def test_a_bad_request_ends_only_its_own_stream(start_gate, line):
    gate = start_gate()
    with gate.dial() as stream:
        stream.sendall(line)
        assert stream.recv(1) == b""
    assert "request" in gate.record(verdict="denied")["error"]
    assert not gate.lookup("example.org")


def test_an_oversized_frame_ends_its_connection(start_gate, serve):
    server, gate = serve(echo), start_gate("host.internal:*")
    with gate.open("host.internal", server.port) as stream:
        stream.sendall((wire.MAX_FRAME + 1).to_bytes(4))
        assert stream.recv(1) == b""


def test_notes_are_folded_bounded_and_plain_but_records_are_complete(start_gate):
    gate = start_gate()
    for name in ["a.org", "a.org", "\x1b[2J\nb.org", *(f"{number}x.org" for number in range(100))]:
        gate.lookup(name)
    notes = gate.notes()
    assert len(set(notes)) == len(notes) == MAX_NOTES + 1 and all(note.isprintable() for note in notes)
    assert len(gate.records()) == 103
    gate.ask("cell", cell=2)
    gate.lookup("a.org")
    assert gate.notes()[-1] == notes[0]


def test_connections_are_limited_and_abandoned_ones_give_way(start_gate, serve, closing):
    release = threading.Event()
    server = serve(lambda connection: (read_all(connection), connection.sendall(b"seen"), release.wait()))
    gate = start_gate("host.internal:*", limits={"gate.MAX_CONNECTIONS": 8})
    held = [closing(gate.connect("host.internal", server.port)) for _ in range(8)]
    with pytest.raises(ConnectionRefusedError):
        gate.connect("host.internal", server.port)
    assert gate.record(verdict="denied")["rule"] == "limit"
    held[3].shutdown(socket.SHUT_WR)
    assert held[3].recv(4) == b"seen"
    gate.connect("host.internal", server.port).close()
    release.set()


def test_silent_streams_are_bounded_and_time_out(start_gate, closing):
    gate = start_gate(limits={"gate.MAX_STREAMS": 4, "gate.REQUEST": 0.2})
    before = psutil.Process(gate.process.pid).num_fds()
    silent = [closing(gate.dial()) for _ in range(16)]
    assert silent[0].recv(1) == b""
    assert psutil.Process(gate.process.pid).num_fds() <= before + 4
    assert not gate.lookup(API)


def test_a_guest_that_does_not_read_stalls_its_servers_not_the_gate(start_gate, serve, closing):
    stalled = []

    def flood(connection):
        connection.settimeout(0.5)
        try:
            for _ in range(64):
                connection.sendall(bytes(1 << 20))
        except TimeoutError:
            stalled.append(connection)

    server, gate = serve(flood), start_gate("host.internal:*")
    before = psutil.Process(gate.process.pid).memory_info().rss
    for _ in range(20):
        closing(gate.open("host.internal", server.port))
    until(lambda: len(stalled) == 20)
    assert psutil.Process(gate.process.pid).memory_info().rss - before < 20 << 20
    assert gate.lookup("host.internal")


def test_the_hosts_proxy_is_used_and_resolves_the_name(start_gate, site, closing, authority):
    server = site(tls=API)
    proxy = closing(Proxy(server.port))
    gate = start_gate(API, environ={"HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{proxy.port}"})
    assert fetch(gate, API, 443, tls=True, authority=authority).status == 200
    with pytest.raises(ConnectionRefusedError):
        gate.connect("other.example.org", 443)
    (head,) = proxy.heads
    assert head.startswith(f"CONNECT {API}:443 ") and "Proxy-Authorization: Basic bWU6cEBzcw==" in head
    assert gate.resolved() == [] and "bWU6" not in gate.everything_told()


def test_plain_http_is_forwarded_to_the_proxy_not_tunnelled(start_gate, site, closing, authority):
    proxy = closing(Proxy(site().port, certificate=authority.issue_cert("127.0.0.1")))
    gate = start_gate(API, environ={"http_proxy": f"https://127.0.0.1:{proxy.port}"})
    assert fetch(gate, API, 80, "/a?b").status == 200
    assert proxy.heads[0].startswith(f"GET http://{API}/a?b HTTP/1.1")


def test_the_proxy_cannot_be_asked_to_repeat_its_login(start_gate, site, closing):
    proxy = closing(Proxy(site().port))
    gate = start_gate(API, environ={"http_proxy": f"http://me:word@127.0.0.1:{proxy.port}"})
    assert fetch(gate, API, 80, method="TRACE", headers={"Max-Forwards": "0"}).status == 403


def test_no_proxy_and_the_hosts_loopback_go_direct_and_a_refusal_is_explained(start_gate, serve, closing):
    server = serve(echo)
    proxy = closing(Proxy(server.port, status=407))
    environ = {"HTTPS_PROXY": f"127.0.0.1:{proxy.port}", "NO_PROXY": f"foo, .{API}"}
    gate = start_gate("*.example.org:*", "host.internal:*", LOOPBACK, environ=environ)
    gate.connect(API, server.port).close()
    gate.connect("host.internal", server.port).close()
    assert proxy.heads == []
    with pytest.raises(ConnectionRefusedError):
        gate.connect("other.example.org", server.port)
    assert "it answered 407" in gate.notes()[0]


def test_the_gate_leaves_when_its_warden_does(start_gate):
    gate = start_gate()
    gate.link.socket.shutdown(socket.SHUT_RDWR)
    gate.process.join(30)
    assert gate.process.exitcode == 0
