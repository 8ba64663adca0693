import hashlib
import io
import os
import platform
import re
import subprocess
import tarfile
from datetime import date
from email.utils import formatdate

import pytest

from kernel_provisioner.backends.gvisor import drivers, releases
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.runtimes import distribution
from kernel_provisioner.runtimes import runsc as runtimes
from kernel_provisioner.runtimes.runsc import find_runsc, install_runsc, runsc_release
from tests.runtimes.openpgp import SigningKey
from tests.runtimes.stand_ins import program, script

PINNED = "release-20261102.0"
NEW_DRIVER, OLD_DRIVER = "580.65.06", "550.54.15"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def path_folder(tmp_path, monkeypatch):
    """All of PATH. With no apt on it, the distribution is not a source."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


@pytest.fixture
def release(site, monkeypatch):
    archive = site.folder / "gvisor.tar.bz2"
    members = {"runsc": script(PINNED, [NEW_DRIVER]), "./gvisor-bin/gvisor_sentry": b"sentry"}
    members |= {"containerd-shim-runsc-v1": b"unused", "gvisor-bin/../../../escaped": b"x"}
    with tarfile.open(archive, "w:bz2") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    checksum = "sha512:" + hashlib.sha512(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(runtimes, "pinned_release", lambda: ("1", f"{site.url}/{archive.name}", checksum))
    return archive


@pytest.mark.parametrize(
    ("version", "released"),
    [
        ("0.0~20240729.0", date(2024, 7, 29)),
        ("release-20261102.0-12-g0123abc", date(2026, 11, 2)),
        ("VERSION_MISSING", None),
    ],
)
def test_versions(tmp_path, version, released):
    assert runsc_release(program(tmp_path / "runsc", version)) == released


@pytest.mark.parametrize(
    ("version", "flags", "needs"),
    [
        ("release-20260817.0", [], False),
        ("release-20260914.0", [], True),
        ("VERSION_MISSING", ["sidecar-release-enforcement-policy"], False),
        ("VERSION_MISSING", ["sidecar-usage-policy"], True),
    ],
)
def test_a_current_runsc_needs_its_folder(tmp_path, version, flags, needs):
    (tmp_path / "link").symlink_to(program(tmp_path / "whole/runsc", version, flags=flags))
    release = runsc_release(tmp_path / "link")
    alone = program(tmp_path / "alone/runsc", version, flags=flags, alone=True)
    if needs:
        with pytest.raises(SandboxError, match=f"no {alone.parent}/gvisor-bin/gvisor_sentry. Run `jupyter"):
            releases.note_flags(str(alone), tmp_path)  # As a launch does.
    else:
        assert runsc_release(alone) == release


def test_one_without_its_folder_gives_way_to_the_release(state, path_folder, release):
    program(path_folder / "runsc", PINNED, alone=True)
    said = []
    assert install_runsc(state, say=said.append).is_relative_to(state)
    assert any("needs the gvisor-bin folder" in line for line in said)


def test_old_means_over_a_year():
    assert runtimes.is_old(date(2025, 1, 1), date(2026, 1, 2))
    assert not runtimes.is_old(date(2025, 1, 1), date(2026, 1, 1))


def test_with_no_runsc_the_error_names_setup(state, path_folder):
    with pytest.raises(SandboxError, match="jupyter sandbox setup"):
        find_runsc(state)


def test_path_comes_first_and_is_remembered(state, path_folder, release, monkeypatch):
    runsc = program(path_folder / "runsc", "release-20250101.0")
    assert find_runsc(state) == install_runsc(state) == runsc
    monkeypatch.setenv("PATH", "")
    assert find_runsc(state) == runsc


def test_one_that_is_too_old_gives_way_to_the_release(state, path_folder, release, tmp_path):
    program(path_folder / "runsc", "0.0~20221219.0")
    runsc = install_runsc(state)
    assert find_runsc(state) == runsc and runsc_release(runsc) == date(2026, 11, 2)
    files = {str(each.relative_to(runsc.parent)) for each in runsc.parent.rglob("*") if each.is_file()}
    assert files == {"runsc", "gvisor-bin/gvisor_sentry"}
    assert os.access(runsc.parent / "gvisor-bin/gvisor_sentry", os.X_OK)
    assert not list(tmp_path.rglob("escaped"))


def test_a_chosen_source_is_kept_and_a_damaged_one_replaced(state, path_folder, release):
    program(path_folder / "runsc", "release-20250101.0")
    runsc = install_runsc(state, "release")
    assert install_runsc(state) == runsc
    (path_folder / "runsc").unlink()
    runsc.write_bytes(b"")
    assert runsc_release(install_runsc(state)) == date(2026, 11, 2)


def test_a_failure_names_each_source_and_changes_nothing(state, path_folder, release):
    release.write_bytes(b"replaced")
    with pytest.raises(SandboxError, match=r"(?s)path: there is no.*distribution: .*release: .*discarded"):
        install_runsc(state)
    assert os.listdir(state / "runtimes") == ["runsc.lock"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_pin(monkeypatch, machine):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    name, url, checksum = runtimes.pinned_release()
    assert url.startswith("https://") and f"/{name}/{machine}/" in url
    assert re.fullmatch("sha512:[0-9a-f]{128}", checksum)


@pytest.mark.parametrize(
    ("os_release", "suite", "vendor"),
    [
        ({"ID": "debian", "VERSION_CODENAME": "bookworm"}, "bookworm-backports", "debian"),
        ({"ID": "debian", "VERSION_CODENAME": "trixie"}, "trixie", "debian"),
        (
            {"ID_LIKE": "ubuntu debian", "VERSION_CODENAME": "xia", "UBUNTU_CODENAME": "noble"},
            "noble",
            "ubuntu",
        ),
    ],
)
def test_which_archive(monkeypatch, path_folder, os_release, suite, vendor):
    program(path_folder / "apt-get", "").write_text("#!/bin/sh\necho http://mirror.invalid/\n")
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: os_release)
    archive = distribution.this_machine()
    assert (archive.suites[0], archive.mirrors[0]) == (suite, "http://mirror.invalid/")
    assert vendor in archive.keyring.name and len(archive.mirrors) == 1


@pytest.fixture
def mirror(site, tmp_path, monkeypatch):
    """A signed apt archive with one package, standing in for the distribution's."""
    tree = tmp_path / "package"
    program(tree / "usr/bin/runsc", "0.0~20250203.0", [OLD_DRIVER], alone=True)
    control = "Package: runsc\nVersion: 1\nArchitecture: all\nMaintainer: Nobody\nDescription: test\n"
    (tree / "DEBIAN").mkdir(mode=0o755)
    (tree / "DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "-Zgzip", "--build", tree, site.folder / "runsc.deb"], check=True)
    deb = (site.folder / "runsc.deb").read_bytes()
    index = f"{control}Filename: runsc.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    arch = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    suite = site.folder / "dists/test"
    (suite / f"main/binary-{arch}").mkdir(parents=True)
    (suite / f"main/binary-{arch}/Packages").write_text(index)
    listing = f" {hashlib.sha256(index.encode()).hexdigest()} {len(index)} main/binary-{arch}/Packages"
    header = f"Suite: test\nDate: {formatdate(usegmt=True)}\nComponents: main\nArchitectures: {arch}"
    (suite / "Release").write_text(f"{header}\nSHA256:\n{listing}\n")
    keyring = tmp_path / "keyring.gpg"
    key = SigningKey()
    keyring.write_bytes(key.public())
    (suite / "Release.gpg").write_text(key.sign((suite / "Release").read_bytes()))
    archive = distribution.Archive((f"{site.url}/nothing", site.url), ("test",), "main", keyring)
    monkeypatch.setattr(distribution, "this_machine", lambda: archive)
    return site.folder


def test_the_distributions_package_is_unpacked(state, mirror):
    runsc = install_runsc(state, "distribution")
    assert runsc.is_relative_to(state) and runsc_release(runsc) == date(2025, 2, 3)
    assert not list(state.rglob(".runsc-*"))


@pytest.mark.parametrize("damage", ["unsigned", "another key", "another package"])
def test_the_archives_signature_is_checked(state, mirror, damage, tmp_path, monkeypatch):
    lax = tmp_path / "lax.conf"
    lax.write_text('Acquire::AllowInsecureRepositories "true"; APT::Get::AllowUnauthenticated "true";\n')
    monkeypatch.setenv("APT_CONFIG", str(lax))
    suite = mirror / "dists/test"
    if damage == "unsigned":
        (suite / "Release.gpg").unlink()
    elif damage == "another key":
        (suite / "Release.gpg").write_text(SigningKey().sign((suite / "Release").read_bytes()))
    else:
        (mirror / "runsc.deb").write_bytes((mirror / "runsc.deb").read_bytes()[:-1] + b"?")
    with pytest.raises(SandboxError, match=r"is not signed|Hash Sum mismatch"):
        install_runsc(state, "distribution")


@pytest.fixture
def sources(state, mirror, release, tmp_path, monkeypatch):
    """All three, each with its own driver. ``sources(driver)`` runs setup, and returns what it downloaded."""
    program(tmp_path / "bin/runsc", "release-20250601.0", ["570.124.06"])
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    pinned = ("20261102.0", *runtimes.pinned_release()[1:])
    monkeypatch.setattr(runtimes, "pinned_release", lambda: pinned)

    def set_up(driver):
        said = []
        install_runsc(state, say=said.append, driver=driver)
        return [line.split()[1] for line in said if line.startswith("Downloading")]

    return set_up


def test_setup_follows_the_driver_and_never_moves_other_kernels_to_an_older_runsc(state, sources):
    assert sources("570.124.06") == [] and runsc_release(find_runsc(state)) == date(2025, 6, 1)
    assert sources(NEW_DRIVER) == ["gVisor"] and runsc_release(find_runsc(state)) == date(2026, 11, 2)
    assert sources(OLD_DRIVER) == ["the"] and runsc_release(find_runsc(state)) == date(2026, 11, 2)
    assert sources(OLD_DRIVER) == sources(NEW_DRIVER) == []
    for driver, year_and_month in {
        "570.124.06": "2025-06",
        NEW_DRIVER: "2026-11",
        OLD_DRIVER: "2025-02",
    }.items():
        match = drivers.match(state, driver, allow_unlisted=True)
        assert (f"{runsc_release(match.runsc):%Y-%m}", match.caveat) == (year_and_month, None)


def test_for_a_driver_that_none_lists_setup_takes_the_newest(state, sources):
    assert sources("470.1.02") == ["gVisor", "the"] and runsc_release(find_runsc(state)) == date(2026, 11, 2)


def test_a_download_that_fails_is_told_and_leaves_a_runsc_for_other_kernels(state, sources, release):
    release.write_bytes(b"replaced")
    said = []
    assert runsc_release(install_runsc(state, say=said.append, driver=NEW_DRIVER)) == date(2025, 6, 1)
    assert said[-1].startswith("Passed over the source release: ")
