"""``disk`` bounds scratch space plus the project's growth."""

import errno
import os
import time

import pytest

from kernel_provisioner.gates.files.tree import MAX_DEPTH
from kernel_provisioner.storage.quota import BLOCK

from .gate import WAIT

MIB = 1 << 20


def full(call, *arguments):
    with pytest.raises(OSError) as raised:
        call(*arguments)
    assert raised.value.errno == errno.ENOSPC


def settles_at(gate, used):
    """Linux tells of a closed file some time after close() returns."""
    deadline = time.monotonic() + WAIT
    while gate.ask("measure_disk")["disk"] != used and time.monotonic() < deadline:
        time.sleep(0.01)
    return gate.ask("measure_disk")["disk"] == used


@pytest.fixture
def gate(new_gate):
    return new_gate().mount().claim(disk=MIB)


def test_scratch_and_project_share_the_limit(gate):
    (gate.tmp / "a").write_bytes(bytes(MIB // 2))
    status = os.statvfs(gate.inside)
    assert (status.f_blocks * BLOCK, status.f_bavail * BLOCK) == (MIB, MIB // 2 - BLOCK)
    full((gate.inside / "b").write_bytes, bytes(MIB // 2))
    assert gate.records("limit", limit="disk", value=MIB) and '`disk = "2MiB"`' in gate.notes()[0]
    (gate.tmp / "a").unlink()
    assert settles_at(gate, BLOCK + (gate.project / "b").stat().st_size)
    (gate.inside / "b").write_bytes(bytes(MIB // 2))


@pytest.mark.parametrize("area", ["inside", "tmp"])
def test_no_way_of_growing_is_free(gate, area):
    folder = getattr(gate, area)
    with (folder / "file").open("wb", buffering=0) as file:
        full(file.truncate, 2 * MIB)
        full(os.posix_fallocate, file.fileno(), 0, 2 * MIB)
        full(os.pwrite, file.fileno(), b"x", 2 * MIB)
        file.truncate(MIB - 3 * BLOCK)
    (folder / "folder").mkdir()
    os.link(folder / "file", folder / "twin")
    full((folder / "empty").touch)
    full((folder / "link").symlink_to, "file")
    for name in ("file", "twin"):
        (folder / name).unlink()
    assert settles_at(gate, BLOCK)


@pytest.mark.parametrize("area", ["inside", "tmp"])
def test_a_deleted_file_counts_until_it_is_closed(gate, area):
    folder = getattr(gate, area)
    with (folder / "file").open("wb", buffering=0) as file:
        file.write(bytes(MIB // 2))
        (folder / "file").unlink()
        file.write(bytes(MIB // 4))
        full((folder / "next").write_bytes, bytes(MIB // 2))
        (folder / "next").unlink()
    assert settles_at(gate, 0)


def test_the_users_sparse_file_is_no_way_around(gate, project):
    for name in ("filled", "deleted"):
        with (project / name).open("wb") as file:
            file.truncate(100 * MIB)
    (gate.inside / "deleted").unlink()
    with (gate.inside / "filled").open("r+b", buffering=0) as file:
        full(lambda: [file.write(bytes(MIB // 4)) for _ in range(8)])


def test_a_project_that_shrank_may_grow_back_but_gives_scratch_nothing(gate, project):
    (project / "data").write_bytes(b"x" * 3 * MIB)
    (gate.inside / "data").unlink()
    full((gate.tmp / "data").write_bytes, bytes(2 * MIB))
    (gate.tmp / "data").unlink()
    (gate.inside / "data").write_bytes(bytes(3 * MIB))


def test_a_restart_keeps_the_count(new_gate, gate):
    (gate.tmp / "locked").mkdir()
    (gate.tmp / "locked/a").write_bytes(bytes(1000))
    os.link(gate.tmp / "locked/a", gate.tmp / "twin")
    (gate.tmp / "locked").chmod(0)
    (gate.inside / "b").write_bytes(bytes(500))
    ended = gate.ask("measure_disk")
    gate.ask("close")
    assert (ended["disk"], ended["growth"]) == (4 * BLOCK + 1500, BLOCK + 500)
    assert gate.events[-1] == {"event": "grown", "growth": ended["growth"]}
    assert new_gate().mount().claim(disk=MIB, growth=ended["growth"]).ask("measure_disk") == ended


def test_a_microvms_own_disk_counts(gate):
    assert gate.ask("charge_disk", size=MIB)["disk"] == MIB
    full((gate.inside / "a").touch)


def test_what_is_nested_out_of_reach_is_not_free_after_a_restart(new_gate, gate):
    gate.ask("close")
    gate.scratch.joinpath(*"d" * (MAX_DEPTH + 1)).mkdir(parents=True)
    full((new_gate().mount().claim(disk=10 * MIB).tmp / "more").touch)
