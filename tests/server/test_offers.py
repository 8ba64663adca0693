"""What the panel offers for a blocked record. These are records only: nothing connects anywhere."""

import pytest

from kernel_provisioner.server.offers import rule_for


def blocked(host, port=None, **more):
    op = "lookup" if port is None else "connect"
    return {
        "type": "net",
        "op": op,
        "verdict": "denied",
        "rule": "default",
        "host": host,
        "port": port,
        **more,
    }


@pytest.mark.parametrize(
    ("record", "rule"),
    [
        (blocked("Data.Example."), "data.example"),
        (blocked("data.example", 443), "data.example"),
        (blocked("host.internal", 51789), "host.internal:51789"),
        (blocked("2001:db8::1", 22), "[2001:db8::1]:22"),
        (blocked("10.1.2.3", 5432), "10.1.2.3:5432"),
        (blocked("pypi.example"), "@pip"),
        (blocked("huggingface.co"), "@huggingface"),
        (blocked("huggingface.co", 443, op="request"), "huggingface.co"),
    ],
)
def test_the_rule_is_the_one_that_lets_the_attempt_through(record, rule):
    assert rule_for(record, {}) == rule


@pytest.mark.parametrize(
    "record",
    [
        blocked("169.254.169.254", 80),
        blocked("::ffff:169.254.169.254", 80),
        blocked("fd00:ec2::254", 80),
        blocked("metadata.google.internal"),
        blocked("224.0.0.1", 80),
        blocked("1.2.0.192.in-addr.arpa"),
        blocked("host.internal"),
        blocked("*.example.org"),
        blocked("@pip"),
        blocked("0x7f000001", 80),
        blocked("data.example", 0),
        blocked("data.example", 53, protocol="udp"),
        blocked("data.example", 443, rule="*.example"),
        blocked("data.example", 443, address="192.0.2.1"),
        blocked(["data.example"], "443"),
    ],
    ids=str,
)
def test_nothing_is_offered_where_no_rule_should_or_could_help(record):
    assert rule_for(record, {}) is None


def test_nothing_is_offered_beyond_the_administrators_ceiling():
    ceilings = {"allow_hosts": ("*.corp.example", "pypi.example")}
    assert rule_for(blocked("git.corp.example"), ceilings) == "git.corp.example"
    assert rule_for(blocked("pypi.example"), ceilings) == "pypi.example"
    assert rule_for(blocked("git.corp.example", 22), ceilings) is None
    assert rule_for(blocked("data.example"), ceilings) is None
