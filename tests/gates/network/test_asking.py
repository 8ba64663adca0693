"""The gate's side of ``unlisted_hosts = "ask"``, with the test as the warden."""

import pytest

from .client import fetch
from .gate import PATIENCE, until
from .servers import echo

API = "api.example.org"


def hold(gate, host, port):
    """The guest's stream, and what the warden is told of it."""
    before = len(held(gate))
    stream = gate.host.open(op="connect", host=host, port=port)
    stream.settimeout(PATIENCE)
    return stream, until(lambda: held(gate)[before:])[0]


def held(gate):
    return [each for each in gate.events if each["event"] == "held"]


def test_nothing_is_looked_up_before_the_answer_and_once_means_one_connection(start_gate, serve, closing):
    server = serve(echo)
    gate = start_gate(f"127.0.0.1:{server.port}", unlisted_hosts="ask")
    assert gate.lookup(API)
    first, question = hold(gate, API, server.port)
    assert (question["host"], question["rule"]) == (API, f"{API}:{server.port}")
    gate.ask("change_rule", action="allow", host="other.example.org")  # It stays held.
    assert (gate.resolved(), server.connections) == ([], 0)
    gate.ask("settle", connections=[question["connection"]], once=True)
    assert closing(first).recv(1) == b"1"

    second, question = hold(gate, API, server.port)
    gate.ask("settle", connections=[question["connection"]], refusal="the answer was no")
    assert closing(second).recv(1) == b""
    third, question = hold(gate, API, server.port)
    gate.ask("settle", connections=[question["connection"]])  # As when a ceiling has refused the rule.
    assert closing(third).recv(1) == b""
    assert gate.resolved() == [API] and "and the answer was no" in gate.notes()[0]

    fourth, _ = hold(gate, API, server.port)
    gate.ask("change_rule", action="allow", host=f"{API}:{server.port}")
    assert closing(fourth).recv(1) == b"+"


def test_an_allowed_name_still_may_not_lead_to_a_private_address(start_gate, serve, closing):
    server = serve(echo)
    gate = start_gate(unlisted_hosts="ask")
    stream, question = hold(gate, API, server.port)
    gate.ask("settle", connections=[question["connection"]], once=True)
    assert closing(stream).recv(1) == b"" and server.connections == 0
    assert "which is loopback" in gate.notes()[0]


def test_a_narrowed_rule_is_not_asked_about(start_gate, site):
    server = site()
    gate = start_gate(f"GET host.internal:{server.port}", unlisted_hosts="ask")
    assert fetch(gate, "host.internal", server.port, method="POST").status == 403
    assert not held(gate)


@pytest.mark.parametrize(
    ("host", "port"),
    [("denied.example.org", 443), ("example.com", 443), (API, 22), ("metadata.google.internal", 80)],
)
def test_nobody_is_asked_about_what_the_policy_can_never_allow(start_gate, host, port):
    ceiling = ["*.example.org", "*.internal"]
    gate = start_gate(unlisted_hosts="ask", deny_hosts=("denied.example.org",), ceiling=ceiling)
    assert gate.lookup(host) == (host == API)
    with pytest.raises(ConnectionRefusedError):
        gate.open(host, port)
    assert (held(gate), gate.resolved()) == ([], [])
    assert "jupyter sandbox allow" not in "".join(gate.notes())
