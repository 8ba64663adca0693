"""Our tables of system calls, for both kinds of machine, against libseccomp's."""

import ctypes

import pytest

from guest import container
from guest.microvm import commands
from kernel_provisioner.backends.container import calls
from kernel_provisioner.backends.firecracker import jail
from kernel_provisioner.backends.gvisor import releases, trace
from kernel_provisioner.storage import scratch_filter
from kernel_provisioner.system import seccomp

_LIBRARY = ctypes.CDLL("libseccomp.so.2")
_SPELLINGS = {"pwrite": "pwrite64"}


def token(architecture):
    return _LIBRARY.seccomp_arch_resolve_name(architecture.encode()) & 0xFFFFFFFF


def numbers(architecture, names):
    """Those of the named calls that exist there."""
    resolve, known = _LIBRARY.seccomp_syscall_resolve_name_arch, ctypes.c_uint32(token(architecture))
    found = (resolve(known, _SPELLINGS.get(name, name).encode()) for name in names.split())
    return tuple(number for number in found if number >= 0)


@pytest.mark.parametrize(("column", "machine", "narrow"), [(0, "x86_64", "x86"), (1, "aarch64", "arm")])
def test_each_table(column, machine, narrow):
    tables = {
        "seccomp": seccomp._SECCOMP,
        "membarrier": releases._MEMBARRIER,
        "pivot_root": jail._SYS_PIVOT_ROOT,
        "execveat": calls._EXECVEAT,
    }
    ours = {name: table[machine] for name, table in tables.items()}
    ours |= {
        name: both[column]
        for name, both in (scratch_filter._NUMBERS | scratch_filter._ANSWERED_AT_ONCE).items()
    }
    assert ours.pop("fchmodat2") == 452  # Too new for libseccomp. New calls have one number everywhere.
    assert {name: (number,) for name, number in ours.items()} == {
        name: numbers(machine, name) for name in ours
    }
    assert container._AGENT_CALLS[machine] == numbers(machine, "mount umount2 unshare")
    assert commands._EXEC_CALLS[machine] == {
        token(each): numbers(each, "execve execveat") for each in (machine, narrow)
    }
    traced = trace._CALLS[machine]
    assert traced.execs == numbers(machine, "execve execveat")
    assert traced.forks == numbers(machine, "clone fork vfork clone3")
    assert traced.start == numbers(machine, "arch_prctl set_tid_address")[0]
