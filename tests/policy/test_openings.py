"""The settings that open the walls: how they are written, and what a ceiling lets through."""

import pytest

from kernel_provisioner.policy import PolicyError, check_ceiling, remedy
from kernel_provisioner.policy.remedies import Remedies

WIDE = 'ports = "any"\npersist = true\noutputs = "unfiltered"\nmounts = ["~/out:rw", "~/in"]'


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("persist", "true", ("packages", "home")),
        ("persist", '["True"]', ("packages", "home")),
        ("persist", '"Home, packages"', ("packages", "home")),
        ("persist", '["home"]', ("home",)),
        ("persist", "false", ()),
        ("ports", "8000", (8000,)),
        ("ports", '[8787, "6006", 8787]', (8787, 6006)),
        ("ports", '"8000, 8501"', (8000, 8501)),
        ("ports", '["Any"]', "any"),
        ("ports", "false", ()),
    ],
)
def test_spellings(machine, name, written, value):
    assert getattr(machine.resolve(user=f"{name} = {written}").policy, name) == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('persist = "package"', "Did you mean 'packages'"),
        ("persist = 1", "not usable"),
        ("ports = 0", "not a port"),
        ("ports = [65536]", "not a port"),
        ('ports = "8000-8010"', "not a port"),
        ("ports = true", "not a port"),
        ('mounts = ":rw"', "names no folder"),
        ('unlisted_hosts = "allow"', "not one of deny, ask"),
    ],
)
def test_a_bad_value_names_the_file_the_key_and_the_cause(machine, line, cause):
    with pytest.raises(PolicyError, match=f"{machine.user_file}: {line.split()[0]}: .*{cause}"):
        machine.resolve(user=line)


@pytest.mark.parametrize("admin", ["[ceilings]", '[ceilings]\nmemory = "4GiB"', "[users.0.ceilings]"])
def test_an_earlier_administrators_file_grants_no_new_opening(machine, admin, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    resolved = machine.resolve(admin=admin, user=WIDE)
    policy = resolved.policy
    assert (policy.ports, policy.persist, policy.outputs) == ((), (), "interactive")
    assert policy.mounts == (f"{machine.home}/out", f"{machine.home}/in")
    assert len(resolved.notes) == 4


def test_with_no_ceilings_the_user_decides(machine):
    policy = machine.resolve(admin='[defaults]\nprofile = "agent"', user=WIDE).policy
    assert (policy.ports, policy.persist, policy.outputs) == ("any", ("packages", "home"), "unfiltered")
    assert policy.mounts == (f"{machine.home}/out:rw", f"{machine.home}/in")


def test_a_ceiling_grants_what_it_names(machine):
    admin = '[ceilings]\nports = [8000]\npersist = "packages"\nmounts = ["~/out/mine:rw", "~/in:rw"]'
    resolved = machine.resolve(admin=admin, user=WIDE)
    assert (resolved.policy.ports, resolved.policy.persist) == ((8000,), ("packages",))
    assert resolved.policy.mounts == (f"{machine.home}/out/mine:rw", f"{machine.home}/in")
    check_ceiling(resolved.ceilings, "ports", 8000)
    with pytest.raises(PolicyError, match="8001 goes beyond"):
        check_ceiling(resolved.ceilings, "ports", 8001)


def test_a_ceiling_makes_nothing_writable_that_the_user_left_read_only(machine):
    admin = '[ceilings]\nmounts = ["/", "~/d/raw/x:rw", "~/d/out:rw"]'
    found = machine.resolve(admin=admin, user='mounts = ["~/d:rw", "~/d/raw"]').policy.mounts
    assert [each for each in found if each.endswith(":rw")] == [f"{machine.home}/d/out:rw"]


def test_a_link_to_a_folder_that_is_named_like_a_mode_is_not_writable(machine):
    machine.folder("data")
    (machine.home / "link").symlink_to(machine.folder("data:rw"))
    assert machine.resolve(user='mounts = "~/link"').policy.mounts == (f"{machine.home}/data:rw:ro",)


def test_a_remedy_is_a_line_that_loads(machine):
    Remedies().use()
    secrets = {"KEY": {"env": "KEY", "hosts": ["example.org"]}}
    for name, value in (("mounts", ['~/a "b"\\é:rw']), ("persist", True), ("secrets", secrets)):
        _, line, rest = remedy(name, value).split("`")
        assert rest.startswith(" in ~/.jupyter/sandbox.toml")
        assert getattr(machine.resolve(user=line).policy, name)
