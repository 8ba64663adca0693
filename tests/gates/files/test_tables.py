"""A microVM's nodes and handles, saved by one gate and served by another."""

import base64
import copy
import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.files import tables, wire
from kernel_provisioner.gates.files.server import Server
from kernel_provisioner.gates.files.tree import Share, Tree
from kernel_provisioner.gates.files.wire import Op
from kernel_provisioner.ipc import sockets

from .gate import plant
from .test_wire import Guest, request


def read(guest, node, handle):
    return guest.ask(Op.READ, node, wire.IO_IN.pack(handle, 0, 100))


def write(guest, node, handle, data):
    return guest.ask(Op.WRITE, node, wire.IO_IN.pack(handle, 0, len(data)) + data)[0]


def number(guest, node):
    code, reply = guest.ask(Op.GETATTR, node)
    assert code == 0
    return wire.ATTR.unpack_from(reply, wire.ATTR_OUT.size)[0]


def opened(guest, path, flags=os.O_RDWR):
    return (node := guest.find(f"project/{path}")), guest.open(node, flags)


def notices(guest):
    """The offset from which each node was outdated, before the reply to one request."""
    guest.socket.sendall(request(Op.STATFS, wire.ROOT))
    found = {}
    while (message := guest.message())[2] == 0:
        node, offset, _ = wire.INVAL_INODE.unpack(message[1])
        found[node] = offset
    return found


@pytest.fixture
def guest(new_gate, project):
    plant(
        project, {"a/file": "old", "a/b/deep": "deep", "gone": "", "secret": "s", "locked": "l", "temp": "t"}
    )
    return Guest(new_gate().listen().claim())


@pytest.fixture
def restore(new_gate):
    return lambda text, **settings: Guest(new_gate("restored").listen().claim(tables=text, **settings))


def test_nodes_and_handles_go_on_working_over_other_inodes(guest, restore, project, tmp_path):
    root, folder, file = guest.find("project"), guest.find("project/a/b"), opened(guest, "a/file")
    temporary = opened(guest, "temp")
    assert guest.ask(Op.UNLINK, root, b"temp\0")[0] == 0
    before = number(guest, file[0])
    text = guest.gate.ask("save_files")["tables"]
    shutil.copytree(project / "a", tmp_path / "copy")
    (project / "a/file").rename(project / "heir")  # It has the inode whose number the guest remembers.
    shutil.rmtree(project / "a")
    (tmp_path / "copy").rename(project / "a")

    later = restore(text)
    assert notices(later).items() >= {(root, 0), (folder, 0), (file[0], 0)}
    assert later.find("project/a/b") == folder and later.ask(Op.LOOKUP, folder, b"deep\0")[0] == 0
    assert read(later, *file) == (0, b"old") and write(later, *file, b"new") == 0
    assert [(project / name).read_text() for name in ("a/file", "heir")] == ["new", "old"]
    assert number(later, file[0]) == before != number(later, later.find("project/heir"))
    assert read(later, *temporary) == (0, b"t") and write(later, *temporary, b"u") == 0
    assert read(later, *temporary) == (0, b"u") and not (project / "temp").exists()
    node, handle = opened(later, "gone")
    assert node > temporary[0] and handle > temporary[1]
    assert later.gate.ask("save_files")["tables"] and not later.gate.notes()


def test_the_rules_now_in_force_apply_to_what_was_open(guest, restore, project, tmp_path):
    gone, secret, locked, deep = (opened(guest, name) for name in ("gone", "secret", "locked", "a/b/deep"))
    reader, folder = opened(guest, "locked", os.O_RDONLY), guest.find("project/a/b")
    text = guest.gate.ask("save_files")["tables"]
    (project / "gone").unlink()
    (project / "a/b").rename(tmp_path / "outside")
    (project / "a/b").symlink_to(tmp_path / "outside")

    later = restore(text, hide=["secret"], protect=["locked"])
    for each in (gone, secret, locked, deep):
        assert read(later, *each)[0] == write(later, *each, b"x") == errno.EBADF
    for node in (secret[0], deep[0], folder):
        assert later.ask(Op.GETATTR, node)[0] == errno.ESTALE
    assert read(later, *reader) == (0, b"l")
    lost = [each.split()[0] for each in later.gate.notes() if "was open at the checkpoint" in each]
    assert lost == ["'gone'", "'secret'", "'locked'", "'deep'"]
    assert {each["path"] for each in later.gate.records(verdict="denied")} == {"secret", "locked"}


def test_a_guest_that_hangs_up_may_dial_once_more_and_keeps_its_handles(guest, project):
    file, path = opened(guest, "a/file"), guest.gate.listening_at
    with pytest.raises(ConnectionRefusedError):
        sockets.connect(path)
    guest.socket.sendall(request(wire.HANG_UP, 0))
    assert guest.socket.recv(1) == b""
    guest = Guest(guest.gate)
    assert notices(guest)[file[0]] == -1 and read(guest, *file) == (0, b"old")
    with pytest.raises(ConnectionRefusedError):
        sockets.connect(path)


def test_what_could_not_come_back_stops_the_save(guest, project):
    def refusal():
        return guest.gate.ask("save_files", expect="failed")["text"]

    node, handle = opened(guest, "locked")
    (project / "locked").rename(project / "moved")
    assert "locked' is open for writing, and now has another name" in refusal()
    assert guest.ask(Op.RELEASE, node, wire.U64.pack(handle))[0] == 0
    (project / "temp").write_bytes(bytes(tables.MAX_NAMELESS + 1))
    opened(guest, "temp", os.O_RDONLY)
    (project / "temp").unlink()
    assert "temp' was deleted or replaced but is still open" in refusal()


def test_a_listing_goes_on_where_it_was_under_a_gate_with_another_hash_seed(guest, project):
    code = "from kernel_provisioner.gates.files.listings import _offset; print(_offset('gone'))"
    other = subprocess.run([sys.executable, "-c", code], env={"PYTHONHASHSEED": "7"}, capture_output=True)
    _, listing = guest.ask(Op.READDIR, guest.find("project"), wire.IO_IN.pack(0, 0, 4096))
    assert wire.DIRENT.unpack_from(listing, listing.index(b"gone") - wire.DIRENT.size)[1] == int(other.stdout)


def test_damaged_tables_are_refused_or_give_nothing_new(guest, project, tmp_path):
    opened(guest, "a/b/deep"), opened(guest, "locked")
    sound, chance = json.loads(guest.gate.ask("save_files")["tables"]), random.Random(1)
    names = [base64.b64encode(each).decode() for each in (b"..", b"../outside", b"", b"a\0", b"x" * 300)]
    odd = [None, -1, 0, 1, 2, 3, 5, 1 << 70, [], "?", *names]
    plant(tmp_path, {"outside": "s"})
    outcomes = set()
    for _ in range(300):
        saved = copy.deepcopy(sound)
        entry = chance.choice(saved["nodes"] + saved["handles"])
        entry[chance.randrange(len(entry))] = chance.choice(odd)
        tree, report = Tree((0, 0)), Mock()
        tree.add(share := Share.open("project", "project", str(project), "/project", writable=True))
        server = Server(tree, Mock(), report, Mock(), Mock(), gvisor=False)
        try:
            server.tables.restore(json.dumps(saved), str(tmp_path))
            outcomes.add(len(server.handles.all()))
        except SandboxError as error:
            assert "damaged" in str(error)
            outcomes.add("refused")
        for handle in server.handles.all():
            assert Path(f"/proc/self/fd/{server.handles.fd(handle)}").resolve().is_relative_to(project)
            server.handles.remove(handle)
        for id in tree.ids():
            server.handles.pins.deleted(tree.node(id).inode)
        for fd in filter(None, (share.fd, server.watch.fd)):
            os.close(fd)
    assert outcomes >= {"refused", 1, 2}
    for text in ("{", json.dumps(sound | {"format": 2}), json.dumps(sound) + " " * tables.MAX_TABLES):
        with pytest.raises(SandboxError, match="damaged"):
            server.tables.restore(text, str(tmp_path))
