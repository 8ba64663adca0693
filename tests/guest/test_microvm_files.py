"""Which file requests a microVM's agent answers without the gate."""

import errno

from guest.microvm.files import HANG_UP, local_reply
from kernel_provisioner.gates.files import wire

_IOCTL = 39


def reply_to(opcode):
    reply = local_reply(memoryview(wire.HEADER_IN.pack(wire.HEADER_IN.size, opcode, 77, 5)))
    return reply and wire.HEADER_OUT.unpack(reply)


def test_the_gate_knows_the_request_to_hang_up():
    assert wire.HEADER_IN.unpack(HANG_UP) == (wire.HEADER_IN.size, wire.HANG_UP, 0, 0)


def test_only_requests_with_a_fixed_answer_stay_in_the_guest():
    assert reply_to(_IOCTL) == (wire.HEADER_OUT.size, -errno.ENOSYS, 77)
    assert {op: reply_to(op) for op in wire.Op if reply_to(op)} == {wire.Op.RELEASEDIR: (16, 0, 77)}
