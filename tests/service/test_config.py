"""What the service decides without starting anything: each caller's settings, and which launches pass."""

import os
import socket
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner import SandboxError
from kernel_provisioner.client import service
from kernel_provisioner.client.settings import resolve
from kernel_provisioner.gates.network.rules import Denied, Destination, Rules
from kernel_provisioner.ipc.framing import BadMessage, decode
from kernel_provisioner.policy import SETTINGS, Policy, places
from kernel_provisioner.policy.hosts import parse_rule
from kernel_provisioner.protocol.launch import VERSION, Claim, Launch, Order
from kernel_provisioner.service import config
from kernel_provisioner.service.forwarding import Forwarder
from kernel_provisioner.service.quotas import Full, Ledger
from kernel_provisioner.service.root import Identity
from kernel_provisioner.service.validation import validated
from tests.kernels import ROOT

CALLER = Identity(61501, 61501, (61510, 61511))
HOME = Path("/home/nobody-at-all")
POLICY = Policy(memory=1 << 30, lifetime=60.0)
CLAIM = Claim("id", POLICY, {}, f"{HOME}/work", f"{HOME}/work", None, {}, 0o22, "key", "hmac-sha256", [])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("etc") / "sandbox.toml"

    def read(text):
        path.write_text(text)
        config.check(path)
        return config.CallerConfig.read(path, CALLER)

    return read


@pytest.fixture(scope="module")
def launch():
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(5)]

    def launch(own, policy={}, claim={}, sockets=5):  # noqa: B006
        order = Order.of(POLICY, "/usr/bin/python3", {"HOME": str(HOME)})
        sent = msgspec.to_builtins(Launch(VERSION, order, CLAIM, [])) | {"fds": sockets}
        sent["claim"] |= {"policy": POLICY.to_json() | policy} | claim
        try:
            checked = validated(decode(sent, Launch, [each.fileno() for each in listeners]), own)
        except BadMessage as error:
            raise SandboxError(str(error)) from error
        return checked.order, checked.claim

    yield launch
    for each in listeners:
        each.close()


def test_groups_replace_in_order_the_user_comes_last_and_restrictions_add_up(read):
    own = read(
        """
        users.61501.ceilings = {disk = "3GiB", hide = "c"}
        users.61502.ceilings = {cpus = 9}
        ceilings = {memory = "1GiB", disk = "1GiB", cpus = 1, hide = ["a"]}
        groups.61511.ceilings = {memory = "4GiB", disk = "2GiB"}
        groups.61510.ceilings = {memory = "2GiB", hide = ["b"]}
        groups.61510.quotas = {kernels = "off"}
        groups.61512.ceilings = {cpus = 8}
        """
    )
    found = own.ceilings(HOME)
    assert [found[name] for name in ("memory", "disk", "cpus", "hide")] == [
        2 << 30,
        3 << 30,
        1,
        ("a", "b", "c"),
    ]
    assert own.quota.kernels is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[users.someone.ceilings]\nmemory = "lots"', r"users.someone.*memory"),
        ("[groups.staff]\nmemory = 1", r"\[groups.staff\]: unknown key"),
        ("[quotas]\nkernel = 1", "Did you mean 'kernels'"),
        ('[service]\nmetrics = "here"', "not an address"),
        ('[ceilings]\npreload = "auto"', "list the modules"),
    ],
)
def test_a_mistake_for_any_user_is_found_at_the_start(read, text, complaint):
    with pytest.raises(SandboxError, match=complaint):
        read(text)


def test_the_sample_loads():
    assert config.check(ROOT / "deploy/sandbox.toml").max_memory == 56 << 30


@pytest.mark.parametrize(
    "text", ["[service]", "\ufeff[ Service ]\r\n", "service = {}", "[quotas]\nkernels = 1"]
)
def test_no_spelling_of_the_file_leaves_a_user_to_their_own_supervisor(tmp_path, monkeypatch, text):
    (path := tmp_path / "sandbox.toml").write_text(text)
    monkeypatch.delenv(service.VARIABLE, raising=False)
    monkeypatch.setattr(service, "ADMIN_FILE", path)
    monkeypatch.setattr(places, "ADMIN_FILE", path)
    monkeypatch.setattr(service, "SOCKET", tmp_path / "absent")
    with pytest.raises(SandboxError, match="service"):
        resolve(tmp_path, environ={"HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("forged", "refusal"),
    [
        ({"policy": {"lifetime": None}}, "lifetime: off goes beyond"),
        ({"policy": {"lifetime": float("nan")}}, "out of range"),
        ({"policy": {"memory": None}}, "memory: off goes beyond"),
        ({"policy": {"pool_size": 64}}, "pool_size: 64 goes beyond"),
        ({"policy": {"audit_max_size": None}}, "goes beyond"),
        ({"policy": {"allow_hosts": ["host.internal:1"]}}, "goes beyond"),
        ({"policy": {"allow_hosts": ["10.0.0.0/8"]}}, "goes beyond"),
        ({"policy": {"isolation": "container"}}, "goes beyond"),
        ({"policy": {"isolation": None}}, "malformed Launch"),
        ({"policy": {"image": "example:1"}}, "goes beyond"),
        ({"policy": {"image": "/srv/images/../other.tar"}}, "goes beyond"),
        ({"policy": {"preload": ["mine"]}}, "preload: mine goes beyond"),
        ({"policy": {"env": {"TOKEN": None}}}, "env: TOKEN goes beyond"),
        ({"policy": {"gpus": 1}}, "does not offer GPUs"),
        ({"policy": {"unlisted_gpu_driver": "allow"}}, "unlisted_gpu_driver: allow goes beyond"),
        ({"policy": {"project_mode": "none"}}, "shares no project"),
        ({"claim": {"id": "../61502/logs/x"}}, "not a usable id"),
        ({"claim": {"project": "relative"}}, "not absolute"),
        ({"claim": {"environ": 7}}, "malformed Launch"),
        ({"claim": {"signature_scheme": "none"}}, "does not understand"),
        ({"sockets": 4}, "sockets are missing"),
    ],
    ids=lambda each: each if type(each) is str else "",
)
def test_a_forged_launch_is_refused(read, launch, forged, refusal):
    own = read(
        'quotas.memory = "2GiB"\n'
        'ceilings = {lifetime = "1h", image = ["/srv/images/*"], preload = ["numpy"], env = ["TZ"]}'
    )
    assert launch(own)[0].memory == 1 << 30
    with pytest.raises(SandboxError, match=refusal):
        launch(own, **forged)


def test_grants_open_an_image_a_range_and_a_container(read, launch):
    own = read('ceilings = {image = "example:*", allow_hosts = "10.0.0.0/8", isolation = "container"}')
    assert launch(own, {"image": "example:1", "allow_hosts": ["10.1.0.0/16"]})[0].image == "example:1"
    assert launch(own, {"isolation": "container"})[0].isolation == "container"


def test_an_honest_policy_passes_unchanged(read, launch):
    policy = replace(
        POLICY,
        cell_timeout=None,
        allow_hosts=("@pip", "*.example.org", "GET example.com:8080/v1/*"),
        env={"A": None, "B": " 1 "},
        secrets={"KEY": {"env": "KEY", "hosts": ["example.org"]}},
        preload=("numpy",),
        protect=("/a b", "!c"),
    )
    assert launch(read(""), policy.to_json())[1].policy == policy


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(name=st.sampled_from([*SETTINGS, *CLAIM.__struct_fields__]), value=_JSON)
def test_any_value_is_refused_or_stays_within_the_ceilings(read, launch, name, value):
    try:
        order, claim = launch(
            read('ceilings.memory = "2GiB"'), **{"policy" if name in SETTINGS else "claim": {name: value}}
        )
    except SandboxError:
        return
    assert order.memory <= 2 << 30 and order.path == os.environ["PATH"] and not claim.debug


def test_a_name_that_pip_resolves_to_a_private_address_needs_a_grant():
    rules, mirror, address = Rules(["@pip"]), Destination("mirror.example", 443), ip_address("10.0.0.5")
    rules.granted = [
        parse_rule("*:*", broad=True),
        parse_rule("GET 10.0.0.0/8/only"),
        parse_rule("10.0.0.5:22"),
    ]
    with pytest.raises(Denied, match="administrator's grant"):
        rules.address(mirror, address)
    rules.granted.append(parse_rule("10.0.0.0/24"))
    rules.grant(mirror, address)


def test_an_entry_of_a_dead_supervisor_does_not_count(read, tmp_path):
    own, ledger = read("service.max_kernels = 1"), Ledger(tmp_path, CALLER.uid)
    (tmp_path / "kernel.61502.0.stale").touch()
    entry = ledger.enter_kernel(None, own)
    with pytest.raises(Full):
        ledger.enter_kernel(None, own)
    entry.close()
    ledger.enter_kernel(None, own).close()


def test_records_wait_while_syslog_is_down_and_are_sent_once(tmp_path):
    (log := tmp_path / "users/61501/logs/k.jsonl").parent.mkdir(parents=True)
    log.write_text('{"seq":1}\n{"seq":2}\n{"torn')
    address = str(tmp_path / "syslog")
    assert not (forwarder := Forwarder(tmp_path, address)).advance() and forwarder.failing
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(address)
        assert forwarder.advance() and (later := Forwarder(tmp_path, address)).finish()
        assert [syslog.recv(999)[-9:] for _ in range(2)] == [b'{"seq":1}', b'{"seq":2}']
    assert (forwarder.sent, later.sent) == (2, 0)
