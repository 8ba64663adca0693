"""Rules and decisions. Nothing here opens a socket, so any address may be named."""

from contextlib import suppress
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.network.dialer import bypasses_proxy
from kernel_provisioner.gates.network.rules import Denied, Destination, Rules
from kernel_provisioner.policy.hosts import normalise, parse_inspect, parse_rule, plain_path
from kernel_provisioner.policy.secrets import parse_secrets

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def at(host, port=443):
    return Destination(normalise(host), port)


def passes(decide, *args):
    with suppress(Denied):
        decide(*args)
        return True
    return False


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" Example.ORG. ", "example.org"),
        ("https://me:pw@example.org/a/b?c#d", "example.org"),
        ("http://[::1]:8080/x", "[::1]:8080"),
        ("postgresql+psycopg://db.example.org/main", "db.example.org:5432"),
        ("*.Bücher.de", "*.xn--bcher-kva.de"),
        ("203.0.113.0/24:5432", "203.0.113.0/24:5432"),
        ("[2001:DB8::]/32:8000-8100", "2001:db8::/32:8000-8100"),
        ("[2001:db8::/32]:*", "2001:db8::/32:*"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("head, get https://example.org/v1/*", "GET,HEAD example.org/v1/*"),
        ("example.org/v1/*", "* example.org/v1/*"),
        ("GET 10.0.0.1/32/8", "GET 10.0.0.1/32/8"),
        ("@PIP", "@pip"),
    ],
)
def test_a_rule_has_one_spelling(text, canonical):
    assert str(parse_rule(text)) == canonical
    assert parse_rule(canonical) == parse_rule(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "a b", "a.org,b.org", "a..org", ".a.org", "a*.org", "a.*.org", "a.org:0", "a.org:x", "@cran"),
        *("127.1", "0x7f000001", "010.0.0.1", "10.0.0.1/8", "10.0.0.0/33", "fe80::1%eth0", "ftp://a.org"),
        *("a.org/v1", "GET a.org/../x", "GET a.org/*/x", "FETCH a.org"),
        *("*", "*.com", "*.co.uk", "*.github.io", "*.amazonaws.com", "*.рф", "*.internal"),
    ],
)
def test_a_bad_rule_is_refused_by_name(text):
    with pytest.raises(SandboxError) as error:
        parse_rule(text)
    assert repr(text) in str(error.value)


def test_lists_that_grant_nothing_may_be_broad():
    assert str(parse_rule("*.COM", broad=True)) == "*.com"
    assert (parse_inspect("All"), parse_inspect("https://a.org/")) == ("*", "a.org")
    with pytest.raises(SandboxError, match="belong in allow_hosts"):
        parse_inspect("GET a.org")


@pytest.mark.parametrize(
    "entry",
    ["hunter2", {"value": "hunter2", "hosts": "a.org"}, {"env": "sk-hunter2", "hosts": "a.org"}]
    + [{"file": "hunter2", "hosts": "a.org"}]
    + [{"env": "A", "hosts": hosts} for hosts in ([], "@pip", "*.com", "x://me:hunter2@a.org")],
)
def test_a_bad_secret_is_refused_without_repeating_it(entry):
    with pytest.raises(SandboxError, match="KEY") as error:
        parse_secrets({"KEY": entry})
    assert "hunter2" not in str(error.value)


@seeded
@given(st.text() | st.text("aA1x0.-_:f%\0\n。ßİ\u200d\uff45", max_size=12) | st.ip_addresses().map(str))
def test_the_normaliser_gives_a_fixed_point_or_refuses(text):
    try:
        host = normalise(text)
    except ValueError:
        return
    assert normalise(str(host)) == host
    assert set(str(host)) <= set("abcdefghijklmnopqrstuvwxyz0123456789.-_:")


PIECES = [
    "GET ",
    "http://",
    "*",
    "*.",
    "a.org",
    "10.0.0.0",
    "::",
    "[",
    "]",
    "/",
    "/8",
    ":",
    "80",
    "-",
    "@",
    "%",
]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=6).map("".join))
def test_any_text_is_a_rule_that_parses_back_or_an_error(text):
    try:
        rule = parse_rule(text, broad=True)
    except SandboxError:
        return
    assert parse_rule(str(rule), broad=True) == rule


HOSTS = ["a.org", "x.a.org", "y.x.a.org", "xa.org", "host.internal"]
HOSTS += ["10.0.0.1", "10.1.0.1", "203.0.113.1", "169.254.169.254", "fd00::1"]
TARGETS = ["a.org", "*.a.org", "x.a.org", "*.x.a.org", "host.internal"]
TARGETS += ["0.0.0.0/0", "10.0.0.0/8", "10.0.0.1", "169.254.0.0/16", "::/0"]
RULES = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["* ", "GET ", "GET,POST "]),
    st.sampled_from(TARGETS),
    st.sampled_from(["", ":80", ":80-443", ":443-444", ":*"]),
    st.sampled_from(["", "/v1/*", "/v1/a"]),
)


@seeded
@given(RULES, RULES, st.booleans())
def test_a_rule_covers_only_rules_that_allow_no_more(wide, narrow, same_host):
    wide, narrow = parse_rule(wide), parse_rule(narrow)
    if same_host:
        narrow = type(narrow)(wide.target, narrow.ports, narrow.methods, narrow.path)

    def allowed(rule):
        rules = Rules([str(rule)])
        places = [at(host, port) for host in HOSTS for port in (80, 81, 443, 444)]
        requests = [(method, path) for method in ("GET", "POST", "PUT") for path in ("/", "/v1/a", "/v1/b")]
        places = [to for to in places if rules.allowing(to)]
        return {(to, each) for to in places for each in requests if passes(rules.request, to, None, *each)}

    assert wide.covers(wide)
    if wide.covers(narrow):
        assert allowed(narrow) <= allowed(wide)


@pytest.mark.parametrize(
    ("rule", "host", "port", "allowed"),
    [
        ("a.org", "A.org.", 80, True),
        ("a.org", "a.org", 22, False),
        ("a.org", "x.a.org", 443, False),
        ("a.org:22", "a.org", 443, False),
        ("*.a.org", "y.x.a.org", 443, True),
        ("*.a.org", "a.org", 443, False),
        ("*.a.org", "xa.org", 443, False),
        ("203.0.113.0/24:5432", "::ffff:203.0.113.9", 5432, True),
        ("203.0.113.0/24", "a.org", 443, False),
        ("::/0", "2001:db8::1", 443, True),
        ("::/0", "203.0.113.9", 443, False),
        ("::/0", "64:ff9b::10.0.0.1", 443, False),
        ("0.0.0.0/0", "10.0.0.1", 443, False),
        ("0.0.0.0/0", "0.0.0.0", 443, False),
        ("10.0.0.0/8", "10.0.0.1", 443, True),
        ("169.254.0.0/16", "169.254.169.254", 80, False),
        ("169.254.169.254", "169.254.169.254", 80, True),
        ("127.0.0.0/8", "host.internal", 80, False),
    ],
)
def test_what_a_rule_allows(rule, host, port, allowed):
    assert passes(Rules([rule]).connect, at(host, port)) == allowed
    assert parse_rule(rule).covers(parse_rule(str(at(host, port)))) == allowed


@pytest.mark.parametrize(
    "address",
    "127.0.0.1 0.0.0.0 10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 169.254.169.254 168.63.129.16 224.0.0.1"  # noqa: SIM905
    " :: ::1 fe80::1 fd00:ec2::254 ::10.0.0.1 2002:a00:1:: 64:ff9b::10.0.0.1".split(),
)
def test_an_allowed_name_does_not_reach_a_reserved_address(address):
    rules = Rules(["a.org", "0.0.0.0/0", "::/0", "10.0.0.0/8:22", "GET 192.168.0.0/16"])
    assert not passes(rules.address, at("a.org"), ip_address(address))
    assert passes(rules.address, at("a.org"), ip_address("64:ff9b::203.0.113.9"))


def test_a_note_never_suggests_opening_a_metadata_service():
    assert (at("10.0.0.1", 22).remedy, at("169.254.169.254", 80).remedy) == ("10.0.0.1:22", None)


def test_deny_wins_and_with_no_port_holds_on_every_port():
    rules = Rules(["*.a.org:*"], ["x.a.org", "y.a.org:22"])
    assert not passes(rules.lookup, "x.a.org") and not passes(rules.connect, at("x.a.org", 5432))
    assert passes(rules.lookup, "y.a.org") and passes(rules.connect, at("y.a.org"))
    assert not passes(rules.connect, at("y.a.org", 22))
    with pytest.raises(SandboxError, match="deny_hosts wins"):
        rules.with_rule(parse_rule("x.a.org:8080"))


@pytest.mark.parametrize("path", ["/admin", "/Admin/", "/%61dmin", "//admin", "/x/../admin", "/admin;x"])
def test_a_denied_path_is_denied_however_it_is_spelled(path):
    rules = Rules(["a.org"], ["DELETE a.org/admin"])
    assert not passes(rules.request, at("a.org"), None, "delete", path)
    assert passes(rules.request, at("a.org"), None, "GET", path)


@pytest.mark.parametrize("path", ["x", "/a/%2e%2e/b", "/a%2fb", "/a\\..\\b", "/a/%252e", "/a/..;/b", "/%00"])
def test_an_ambiguous_path_is_not_plain(path):
    assert plain_path(path) is None


def test_revoke_never_only_seems_to_work():
    rules = Rules(["*.a.org", "b.org:5432", "b.org", "GET c.org/v1/*"])
    assert list(map(str, rules.without_rule(parse_rule("b.org")))) == ["*.a.org", "GET c.org/v1/*"]
    for text, complaint in [
        ("x.a.org", "also allows"),
        ("b.org:443", "also allows"),
        ("d.org", "not allowed"),
    ]:
        with pytest.raises(SandboxError, match=complaint):
            rules.without_rule(parse_rule(text))


@pytest.mark.parametrize("revoked", ["host.internal:8", "127.0.0.1:8"])
def test_revoke_knows_the_loopbacks_other_names(revoked):
    with pytest.raises(SandboxError, match="also allows"):
        Rules(["host.internal:8", "127.0.0.1:8"]).without_rule(parse_rule(revoked))
    assert len(Rules([revoked, "host.internal:9", "127.0.0.1:9"]).without_rule(parse_rule(revoked))) == 2


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("A.org", "x.a.org", True),
        (".a.org", "xa.org", False),
        ("a.org:80", "a.org", False),
        ("b.org, a.org:443", "a.org", True),
        ("10.0.0.0/8,::1", "10.1.2.3", True),
        ("[fd00::1]:443", "fd00::1", True),
        ("*", "a.org", True),
        ("", "a.org", False),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    assert bypasses_proxy(at(host), no_proxy) == direct
