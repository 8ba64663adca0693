"""The stream from a microVM, where no trusted kernel stands between the guest and the gate."""

import errno
import os
import socket
import stat
import struct
import time
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernel_provisioner.gates.files import handles, wire
from kernel_provisioner.gates.files.wire import Op

from .gate import OWNER, WAIT, Gate, plant, snapshot


def request(op, node, body=b"", unique=1):
    return wire.HEADER_IN.pack(wire.HEADER_IN.size + len(body), op, unique, node) + body


class Guest:
    def __init__(self, gate):
        self.gate, self.socket = gate, gate.dial()
        self._replies = self.socket.makefile("rb")

    def message(self):
        size, code, unique = wire.HEADER_OUT.unpack(self._replies.read(wire.HEADER_OUT.size))
        return -code, self._replies.read(size - wire.HEADER_OUT.size), unique

    def reply(self):
        message = self.message()
        return message if message[2] else self.reply()  # A notification answers nothing.

    def ask(self, op, node, body=b""):
        self.socket.sendall(request(op, node, body))
        return self.reply()[:2]

    def find(self, path):
        node = wire.ROOT
        for name in path.split("/"):
            code, entry = self.ask(Op.LOOKUP, node, name.encode() + b"\0")
            assert code == 0
            node = wire.ENTRY_OUT.unpack_from(entry)[0]
        return node

    def open(self, node, flags):
        code, reply = self.ask(Op.OPEN, node, wire.OPEN_IN.pack(flags))
        assert code == 0
        return wire.OPEN_OUT.unpack(reply)[0]


def setattr_body(valid, handle=0, size=0, mode=0, uid=0):
    return wire.SETATTR_IN.pack(valid, handle, size, 0, 0, 0, 0, mode, uid, 0)


def faults(gate):
    gate.ask("measure_disk")
    return [event["text"] for event in gate.events if event["event"] == "fault"]


@pytest.fixture
def guest(new_gate, project, tmp_path):
    plant(tmp_path, {"outside/secret": "s", "project/.envrc": "mine", "project/file": "text"})
    (project / "out").symlink_to(tmp_path / "outside")
    (project / "secret").symlink_to(tmp_path / "outside/secret")
    os.mkfifo(project / "fifo")
    gate = new_gate()
    guest = Guest(gate)
    guest.gate = gate.claim()
    return guest


def test_a_dialogue_in_pieces_and_back_to_back(guest):
    node = guest.find("project/file")
    handle = guest.open(node, os.O_RDWR)
    data = os.urandom(wire.MAX_DATA)
    stream = request(Op.WRITE, node, wire.IO_IN.pack(handle, 0, len(data)) + data, 7)
    stream += request(Op.FORGET, 99, wire.U64.pack(1), 8) + request(999, node, b"", 9)
    stream += request(Op.READ, node, wire.IO_IN.pack(handle, 0, len(data)), 10)
    for piece in (stream[:2], stream[2:45], stream[45:]):
        guest.socket.sendall(piece)
    assert guest.reply() == (0, wire.WRITE_OUT.pack(len(data)), 7)
    assert guest.reply() == (errno.ENOSYS, b"", 9)
    assert guest.reply() == (0, data, 10)


def test_every_file_has_the_given_owner_and_cannot_be_given_away(guest):
    node = guest.find("project/file")
    code, reply = guest.ask(Op.SETATTR, node, setattr_body(wire.SET_UID, uid=OWNER[0]))
    assert code == 0 and list(wire.ATTR.unpack_from(reply, wire.ATTR_OUT.size)[11:13]) == OWNER
    assert guest.ask(Op.SETATTR, node, setattr_body(wire.SET_UID, uid=7))[0] == errno.EPERM
    assert (guest.gate.project / "file").stat().st_uid == os.getuid()


@pytest.mark.parametrize("name", [b"..", b".", b"", b"out/secret", b"/etc"])
def test_a_name_is_one_entry(guest, name):
    project = guest.find("project")
    assert guest.ask(Op.LOOKUP, project, name + b"\0")[0] == errno.EINVAL
    assert guest.ask(Op.MKDIR, project, wire.MKDIR_IN.pack(0o755) + name + b"\0")[0] == errno.EINVAL
    assert guest.ask(Op.RENAME, project, wire.U64.pack(project) + b"file\0" + name + b"\0")[0] == errno.EINVAL


def test_the_gate_follows_no_link_and_opens_no_fifo(guest, tmp_path):
    before = snapshot(tmp_path / "outside"), (tmp_path / "outside/secret").stat().st_mtime_ns
    assert guest.ask(Op.LOOKUP, guest.find("project/out"), b"secret\0")[0] == errno.ENOTDIR
    assert guest.ask(Op.READDIR, guest.find("project/out"), wire.IO_IN.pack(0, 0, 4096))[0] == errno.ENOTDIR
    for node in (guest.find("project/secret"), guest.find("project/fifo")):
        assert guest.ask(Op.OPEN, node, wire.OPEN_IN.pack(os.O_RDONLY))[0] == errno.ENXIO
        assert guest.ask(Op.SETATTR, node, setattr_body(wire.SET_SIZE))[0] == errno.ENXIO
    assert guest.ask(Op.SETATTR, guest.find("project/secret"), setattr_body(wire.SET_MODE))[0]
    guest.ask(Op.SETATTR, guest.find("project/secret"), setattr_body(wire.SET_MTIME))
    guest.ask(
        Op.CREATE, guest.find("project"), wire.CREATE_IN.pack(os.O_RDWR | os.O_TRUNC, 0o644) + b"secret\0"
    )
    assert (snapshot(tmp_path / "outside"), (tmp_path / "outside/secret").stat().st_mtime_ns) == before


def test_a_handle_gives_no_more_than_it_was_opened_for(guest):
    protected, plain = guest.find("project/.envrc"), guest.find("project/file")
    reader, writer = guest.open(protected, os.O_RDONLY), guest.open(plain, os.O_WRONLY)
    assert guest.ask(Op.WRITE, protected, wire.IO_IN.pack(reader, 0, 1) + b"x")[0] == errno.EBADF
    assert guest.ask(Op.FALLOCATE, protected, wire.FALLOCATE_IN.pack(reader, 0, 99, 0))[0] == errno.EBADF
    for handle in (reader, writer):
        assert guest.ask(Op.SETATTR, protected, setattr_body(wire.SET_SIZE | wire.SET_HANDLE, handle))[0]
    exchange = wire.RENAME2_IN.pack(guest.find("project"), 2) + b"file\0.envrc\0"
    assert guest.ask(Op.RENAME2, guest.find("project"), exchange)[0] == errno.EINVAL
    assert (guest.gate.project / ".envrc").read_text() == "mine"


def test_writing_to_a_setuid_program_clears_the_bit(guest):
    (guest.gate.project / "file").chmod(0o6755)
    node = guest.find("project/file")
    assert guest.ask(Op.WRITE, node, wire.IO_IN.pack(guest.open(node, os.O_WRONLY), 0, 1) + b"x")[0] == 0
    assert stat.S_IMODE((guest.gate.project / "file").stat().st_mode) == 0o755


def test_handles_are_bounded(new_gate, project):
    plant(project, {"file": ""})
    gate = new_gate(before=lambda: setattr(handles, "MAX_HANDLES", 20))
    guest = Guest(gate)
    gate.claim()
    node = guest.find("project/file")
    codes = [guest.ask(Op.OPEN, node, wire.OPEN_IN.pack(0))[0] for _ in range(22)]
    assert codes == [0] * 20 + [errno.ENFILE] * 2


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<I", 1 << 31),
        bytes(40),
        request(Op.SETATTR, 2, b"short"),
        request(Op.LOOKUP, 1, b"endless"),
    ],
    ids=["oversized", "empty", "short", "unterminated"],
)
def test_a_malformed_request_is_a_fault(guest, data):
    guest.socket.sendall(data)
    assert guest.socket.recv(1) == b""
    assert len(faults(guest.gate)) == 1


def test_a_guest_that_reads_no_replies_stalls_only_itself(guest):
    (guest.gate.project / "file").write_bytes(bytes(wire.MAX_DATA))
    node = guest.find("project/file")
    read = request(Op.READ, node, wire.IO_IN.pack(guest.open(node, 0), 0, wire.MAX_DATA))
    guest.socket.settimeout(0.3)
    deadline = time.monotonic() + WAIT
    with pytest.raises(TimeoutError):
        while time.monotonic() < deadline:
            guest.socket.sendall(read * 100)
    guest.gate.cell(1)
    guest.gate.ask("close")


SMALL = st.integers(0, 12)
NUMBER = st.one_of(SMALL, SMALL, st.sampled_from([0o644, 0o4755, 0o100644, 0x202, 0x49, 2**31, 2**32 - 1]))
WORD = st.one_of(SMALL, SMALL, st.sampled_from([4096, 2**40, 2**63 - 1, 2**63, 2**64 - 1]))
NAME = st.sampled_from(
    [b"a", b"b", b"file", b".envrc", b"out", b"secret", b"fifo", b"..", b"../x", b"\xff" * 300]
)
NAME = NAME.map(lambda name: name + b"\0")
SIGNED = st.sampled_from([0, -1, 2**63 - 1, -(2**63)])


def body(layout, *fields, names=0):
    parts = st.tuples(st.tuples(*fields).map(lambda values: layout.pack(*values)), *[NAME] * names)
    return parts.map(b"".join)


NOTHING = struct.Struct("")
BODIES = {
    (Op.LOOKUP, Op.UNLINK, Op.RMDIR, Op.GETATTR, Op.READLINK, Op.STATFS): body(NOTHING, names=1),
    (Op.SYMLINK,): body(NOTHING, names=2),
    (Op.OPEN, Op.ACCESS, Op.MKDIR): body(wire.U32, NUMBER, names=1),
    (Op.MKNOD, Op.CREATE): body(wire.CREATE_IN, NUMBER, NUMBER, names=1),
    (Op.RENAME, Op.LINK, Op.FORGET, Op.RELEASE): body(wire.U64, WORD, names=2),
    (Op.RENAME2, Op.FSYNC, Op.FSYNCDIR): body(wire.RENAME2_IN, WORD, NUMBER, names=2),
    (Op.READ, Op.READDIR, Op.READDIRPLUS): body(wire.IO_IN, WORD, WORD, NUMBER),
    (Op.WRITE,): body(wire.IO_IN, SMALL, WORD, st.just(1)).map(lambda head: head + b"x"),
    (Op.FALLOCATE,): body(wire.FALLOCATE_IN, SMALL, WORD, WORD, SMALL),
    (Op.SETATTR,): body(wire.SETATTR_IN, st.integers(0, 511), SMALL, WORD, SIGNED, SIGNED, *[NUMBER] * 5),
}
REQUESTS = st.one_of(
    st.builds(request, st.sampled_from(ops), SMALL, bodies) for ops, bodies in BODIES.items()
)


@settings(derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(REQUESTS, min_size=40, max_size=80), st.binary(max_size=80))
def test_no_requests_crash_the_gate_or_reach_what_they_should_not(tmp_path_factory, requests, noise):
    base = tmp_path_factory.mktemp("wire")
    plant(base, {"outside/secret": "s", "project/.envrc": "mine", "project/file": "text", "project/a/b": ""})
    (base / "project/out").symlink_to(base / "outside")
    gate, before = Gate(base), snapshot(base / "outside")
    try:
        guest = Guest(gate)
        gate.claim(disk=1 << 20)
        for path in ("project/out", "project/a", "project/a/b", "project/file", "project/.envrc"):
            guest.ask(Op.OPEN, guest.find(path), wire.OPEN_IN.pack(os.O_RDWR))
        guest.socket.sendall(b"".join(requests) + request(Op.DESTROY, 1, unique=2))
        while guest.reply()[2] != 2:
            pass
        guest.socket.sendall(noise)
        with suppress(OSError):
            guest.socket.shutdown(socket.SHUT_RDWR)
        gate.ask("close")
    finally:
        gate.stop()
    assert snapshot(base / "outside") == before and (base / "project/.envrc").read_text() == "mine"
