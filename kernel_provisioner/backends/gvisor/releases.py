"""Differences between releases of runsc: the flags that they accept, and the delays that can be avoided."""

import os
import platform
import re
import resource
import subprocess
from contextlib import suppress
from datetime import date
from pathlib import Path

import msgspec

from ...errors import SandboxError
from ...runtimes.runsc import VERSION_TIMEOUT, working_release
from ...system import seccomp

_FILE = "flags"  # In a snapshot's folder.
_DESCRIPTORS = 4096
# Up to this release, every runsc process registers for private expedited membarrier as it starts, though only
# the KVM and SlimVM platforms use it and we run systrap. gVisor's commit 00160b93c ended that in 20260714.0.
_LAST_EAGER_MEMBARRIER = date(2026, 7, 6)
# Up to this release, the trace has the true result of an exec call. gVisor's commit 436301196 ended that.
_LAST_FINAL_RESULTS = date(2025, 8, 11)
_MEMBARRIER = {"x86_64": 324, "aarch64": 283}
_REGISTER_PRIVATE_EXPEDITED = 16


class Flags(msgspec.Struct):
    """The options of a restore that depend on the release of runsc."""

    before: list[str]  # Global flags, which come before the subcommand.
    after: list[str]  # Flags of the `restore` subcommand.
    skip_membarrier: bool = False
    final_results: bool = False  # See ``trace``.


def note_flags(runsc: str, snapshot: Path) -> None:
    """Query runsc while a snapshot is built and save the answers, because asking would slow every restore."""
    # runsc adds a mount option where it finds FUSE, and so refuses to restore beside the files gate what was
    # saved without it. Skipping the validation is safe because the spec is part of the snapshot's key.
    before = known_flags(runsc, ["flags"], "--restore-spec-validation=ignore")
    # With this flag the guest runs while its memory is still being read.
    after = known_flags(runsc, ["restore", "--help"], "--background")
    release = working_release(Path(runsc))
    skip_membarrier = release is not None and release <= _LAST_EAGER_MEMBARRIER
    final_results = release is not None and release <= _LAST_FINAL_RESULTS
    (snapshot / _FILE).write_bytes(msgspec.json.encode(Flags(before, after, skip_membarrier, final_results)))


def noted_flags(snapshot: Path) -> Flags:
    return msgspec.json.decode((snapshot / _FILE).read_bytes(), type=Flags)


def known_flags(runsc: str, question: list[str], flag: str) -> list[str]:
    """``[flag]`` if runsc's answer to ``question`` lists it, and otherwise nothing."""
    try:
        said = subprocess.run(
            [runsc, *question], stdin=subprocess.DEVNULL, capture_output=True, timeout=VERSION_TIMEOUT
        )
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"{runsc} does not answer. `jupyter sandbox doctor` checks it.") from error
    listed = re.findall(
        r"^\s*--?([\w-]+)", (said.stdout + said.stderr).decode(errors="replace"), re.MULTILINE
    )
    return [flag] if flag.removeprefix("--").partition("=")[0] in listed else []


def spare_waits(flags: Flags) -> None:
    """Avoid RCU grace periods of about 15 ms each. Call this in the process that is about to exec runsc."""
    _grow_descriptor_table()
    if flags.skip_membarrier:
        _skip_barrier_registration()


def _grow_descriptor_table() -> None:
    """Grow the table now: Linux waits when it grows that of a threaded process. Children inherit the size."""
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, min(_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1)
    os.close(null)


def _skip_barrier_registration() -> None:
    """Install a seccomp filter that makes the membarrier registration return success without running."""
    registers = seccomp.Test(0, seccomp.EQUALS, _REGISTER_PRIVATE_EXPEDITED)
    with suppress(OSError):  # If this fails, runsc merely waits.
        seccomp.install([seccomp.Rule(_MEMBARRIER[platform.machine()], seccomp.ERRNO, [registers])])
