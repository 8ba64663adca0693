"""Getting Firecracker and a guest kernel, from a local server or from the user."""

import hashlib
import io
import os
import re
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.runtimes import firecracker as microvm_runtime
from kernel_provisioner.runtimes.firecracker import find_runtime, install_runtime, read_pins, versions_of
from kernel_provisioner.runtimes.firecracker_versions import Versions, advisories

MACHINE = os.uname().machine
PINNED = re.search(r"/v([\d.]+)/", read_pins()[MACHINE]["release"]["url"])[1]


def program(name, version):
    """The start of a script that tells its version as the makers' programs do, up to an open comment."""
    return f'#!/bin/sh\n[ "$1" = --version ] && echo "{name.title()} v{version}"\n#'


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def publish(site, monkeypatch):
    """Serves a release in the makers' layout, and points the pins at it."""
    pins = read_pins()
    monkeypatch.setattr(microvm_runtime, "read_pins", lambda: pins)

    def publish(version):
        with tarfile.open(site.folder / "release", "w:gz") as tar:
            for name in ("firecracker", "jailer"):
                member = tarfile.TarInfo(pins[MACHINE]["release"][name])
                content = f"{program(name, PINNED)}{name} {version}".encode()
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        (site.folder / "kernel").write_text(f"kernel {version}")
        for part, pin in pins[MACHINE].items():
            checksum = hashlib.sha256((site.folder / part).read_bytes()).hexdigest()
            pin.update(url=f"{site.url}/{part}", checksum=f"sha256:{checksum}")

    return publish


def texts(runtime):
    return [path and path.read_text().rpartition("#")[2] for path in runtime]


@pytest.fixture
def own(tmp_path):
    files = {name: tmp_path / f"my-{name}" for name in ("firecracker", "jailer", "kernel", "initrd")}
    for name, path in files.items():
        path.write_text(f"{program(name, PINNED)}my {name}")
    return files


def test_both_architectures_are_pinned_to_one_release_of_the_makers():
    pins = read_pins()
    assert set(pins) == {"x86_64", "aarch64"}
    for machine, parts in pins.items():
        release = parts["release"]
        assert release["url"].startswith("https://github.com/firecracker-microvm/firecracker/releases/")
        assert release["url"].endswith(f"/{os.path.basename(release['firecracker'])}.tgz")
        for pin in parts.values():
            assert machine in pin["url"] and re.fullmatch("sha256:[0-9a-f]{64}", pin["checksum"])


def test_a_download_happens_once_and_follows_a_new_pin(state, site, publish):
    publish(1)
    runtime = install_runtime(state)
    assert texts(runtime) == ["firecracker 1", "jailer 1", "kernel 1", None]
    assert os.access(runtime.firecracker, os.X_OK)
    identity = runtime.identity()
    for file in site.folder.iterdir():
        file.unlink()
    assert install_runtime(state).identity() == identity
    publish(2)
    assert texts(install_runtime(state)) == ["firecracker 2", "jailer 2", "kernel 2", None]
    assert runtime.identity() != identity


@pytest.mark.parametrize("part", ["release", "kernel"])
def test_a_download_that_differs_is_never_installed(state, site, publish, part):
    publish(1)
    with open(site.folder / part, "ab") as file:
        file.write(b"\0")
    with pytest.raises(SandboxError, match="discarded"):
        install_runtime(state)
    with pytest.raises(SandboxError, match="jupyter sandbox setup"):
        find_runtime(state)


def test_the_users_own_files_are_copied_and_outlast_a_later_setup(state, publish, own):
    publish(1)
    identity = install_runtime(state, **own).identity()
    assert install_runtime(state, **own).identity() == identity
    own["firecracker"].write_text("changed since")
    assert texts(install_runtime(state)) == ["my firecracker", "my jailer", "my kernel", "my initrd"]


def test_a_new_kernel_does_not_inherit_the_last_ones_initrd(state, own):
    install_runtime(state, **own)
    assert install_runtime(state, kernel=own["kernel"]).initrd is None


def test_files_that_belong_together_must_come_together(state, own, tmp_path):
    for name in ("jailer", "initrd"):
        with pytest.raises(SandboxError, match="Give both"):
            install_runtime(state, **{name: own[name]})
    with pytest.raises(SandboxError, match=r"Cannot take .*missing as the firecracker"):
        install_runtime(state, firecracker=tmp_path / "missing")


def write(files, firecracker, jailer=None, kernel="6.1.0"):
    files["firecracker"].write_text(program("firecracker", firecracker))
    files["jailer"].write_text(program("jailer", jailer or firecracker))
    files["kernel"].write_text(f"\0Linux version %s\0Linux version {kernel} (builder@host)")


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        (["1.9.1"], "too old"),
        (["1.14.0"], "corrupts the saved memory"),
        (["1.14.1"], "corrupts the saved memory"),
        (["1.16.0"], "cut a guest off"),
        (["1.16.1"], "cut a guest off"),
        (["1.13.2", None, "6.18.56"], "1.14 mends"),
        (["1.15.1", "1.14.4"], "jailer is of release 1.14.4"),
        (["1.15.1", None, "5.10.240"], "must be 5.17"),
        (["not a version"], "another program"),
    ],
)
def test_bad_files_are_not_installed_and_are_refused_if_they_were(state, own, versions, cause, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)  # Only root uses the jailer.
    good = install_runtime(state, **own)
    identity = good.identity()
    write(own, *versions)
    with pytest.raises(SandboxError, match=f"{cause}.*Nothing was installed.*jupyter sandbox setup"):
        install_runtime(state, **own)
    assert find_runtime(state).identity() == identity

    write(good._asdict(), *versions)  # As a release that checked nothing would have left them.
    for use in (find_runtime, install_runtime):
        with pytest.raises(SandboxError, match=f"{cause}.*remove {good.kernel.parent} and run"):
            use(state)
    write(own, PINNED)
    assert install_runtime(state, **own) == good


def test_a_new_kernel_is_judged_with_the_firecracker_that_stays(state, own, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="x86_64"))
    write(own, "1.12.1")
    install_runtime(state, **own)
    write(own, "1.12.1", kernel="6.17.1")
    with pytest.raises(SandboxError, match=r"1\.12\.1 corrupts the data.*this one is 6\.17"):
        install_runtime(state, kernel=own["kernel"])
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="aarch64"))
    with pytest.raises(SandboxError, match="arm64"):
        find_runtime(state)


def test_a_file_that_cannot_run_is_refused(state, own):
    own["firecracker"].write_bytes(b"\x7fELF for another machine")
    with pytest.raises(SandboxError, match="does not run on this machine"):
        install_runtime(state, **own)


@pytest.mark.parametrize("version", ["1.14.2", "1.15.1", "1.17.0-dev", "2.0.0"])
def test_good_versions_pass_and_are_asked_once(state, own, version, monkeypatch):
    write(own, version, kernel="6.18.56")
    install_runtime(state, **own)
    monkeypatch.delattr(subprocess, "run")
    assert versions_of(find_runtime(state)).reports_free_pages


def test_the_pinned_files_have_no_known_fault_and_report_free_pages(state, own):
    for parts in read_pins().values():
        assert f"/v{PINNED}/" in parts["release"]["url"]
        write(own, PINNED, kernel=parts["kernel"]["url"].rpartition("-")[2])
        versions = versions_of(install_runtime(state, **own))
        assert versions.kernel and versions.reports_free_pages and not advisories(versions)
    assert advisories(Versions((1, 13, 1), (1, 13, 1), None)) == ["CVE-2026-5747", "CVE-2026-1386"]
