"""The Linux system calls that the standard library lacks, and child processes that die with us."""

import ctypes
import logging
import os
import signal
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000

_PR_SET_PDEATHSIG = 1
_PR_GET_DUMPABLE, _PR_SET_DUMPABLE = 3, 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

_AT_FDCWD, _STATX_BTIME = -100, 0x800

_HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, what: str) -> int:
    """Turn the -1 of a call into ``libc`` into an OSError that names the call."""
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), kind.encode() or None
    checked(libc.mount(*names, ctypes.c_ulong(flags), data.encode() or None), f"mount {target}")


def enter_namespaces(flags: int = 0) -> None:
    """Enter a private mount namespace and those in ``flags``; an ordinary user becomes root inside them."""
    uid, gid = os.geteuid(), os.getegid()
    checked(libc.unshare(flags | CLONE_NEWNS | (CLONE_NEWUSER if uid else 0)), "unshare")
    if uid:
        # A process that has given up root cannot write its own maps while it is closed to debuggers.
        dumpable = libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1
        set_dumpable(True)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        set_dumpable(dumpable)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def _prctl(option: int, value: object) -> None:
    checked(libc.prctl(option, value, 0, 0, 0), "prctl")


def die_with_parent(number: signal.Signals = signal.SIGKILL) -> None:
    """Get a signal when the thread that made this process ends. A change of user clears this."""
    _prctl(_PR_SET_PDEATHSIG, number.value)


def set_dumpable(dumpable: bool) -> None:
    """Whether other processes of the same user may trace this one, or look at its memory and descriptors."""
    _prctl(_PR_SET_DUMPABLE, int(dumpable))


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that it can be waited for."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _close_all_but(keep: Iterable[int]) -> None:
    """Point every other descriptor at /dev/null.

    Closing them would free numbers that inherited objects still hold, and close again when collected.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, null, *keep}:
        os.dup2(null, fd, inheritable=False)
    os.close(null)


def fork(name: str, main: Callable[[], int | None], keep: Iterable[int] = ()) -> int:
    """Run ``main`` in a child that dies with this process and holds only the descriptors in ``keep``.

    Returns the child's pid; what ``main`` returns is its exit status. Call it from the main thread.
    """
    parent = os.getpid()
    # A signal that reached the child before its handlers are reset would wake the parent's loop as its own.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid:
        return pid
    status = 1
    try:
        die_with_parent()
        # The first process of a new pid namespace sees its parent as 0.
        if os.getppid() in (parent, 0):
            _prctl(_PR_SET_NAME, name.encode())
            signal.set_wakeup_fd(-1)
            for number in _HANDLED:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _close_all_but(keep)
            status = main() or 0
    except BaseException:
        logging.getLogger(__name__).exception("The process %s failed.", name)
    finally:
        with suppress(OSError, ValueError):
            sys.stderr.flush()
        os._exit(status)


def birth_time(path: str) -> int:
    """When a file was made, in nanoseconds. It is 0 where the filesystem or the C library does not say."""
    status = ctypes.create_string_buffer(256)  # struct statx: the mask is at 0, and the birth time at 80.
    with suppress(AttributeError):
        if libc.statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status) == 0:
            mask, seconds, nanoseconds = struct.unpack_from("I76xqI", status)
            return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0
    return 0
