"""The trial: /dev/kvm can open, and make machines, where no guest will boot or be restored."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ...errors import SandboxError
from ...images import disk
from ...runtimes import page_size
from ...runtimes.firecracker import Runtime, find_runtime
from ...runtimes.firecracker_versions import BadRuntime
from ...storage.scratch_disk import find_mke2fs
from ...system import apparmor
from ...system.atomic import write_file
from ...system.locks import locked
from ...system.paths import private_directory
from .jail import Jail
from .vmm import SAVED, Vmm, boot_files

_PATIENCE = 45.0  # Seconds. Hardware takes less than one; a loaded, emulated machine can take thirty.

_FORMAT = 3
_KVM = "/dev/kvm"
_MEMORY_MIB = 192
_ALIVE = "the trial is running"
_BALLOON = "with a balloon"
# It speaks through Linux's log, which needs no interrupt: before Firecracker 1.16 a snapshot can lose one.
_SCRIPT = f"""
mount -n -t proc proc /proc
known=
while read -r line; do known="$known ${{line##*[[:space:]]}} "; done < /proc/filesystems
for wanted in cgroup2 ext4 fuse overlay; do
  case $known in *" $wanted "*) ;; *) echo "The guest kernel has no $wanted."; exit ;; esac
done
mount -n -t sysfs sys /.sandbox/boot
balloon=
for device in /.sandbox/boot/bus/virtio/drivers/virtio_balloon/virtio*; do
  if [ -e "$device" ]; then balloon="{_BALLOON}"; fi
done
while echo "<2>$balloon {_ALIVE}" > /dev/kmsg; do sleep 0.1; done
"""


def known_obstacle(state: Path) -> tuple[bool, str | None]:
    """Without booting: whether it is known if microVMs work here, and if they do not, why."""
    try:
        runtime = _check_supplies(state)
    except SandboxError as error:
        return True, str(error)
    with suppress(OSError, ValueError, KeyError, TypeError):
        verdict = json.loads(_verdict_file(state).read_text())
        # A reboot often comes with the cure: a setting of the firmware, or of the machine around this one.
        if verdict["of"] == _subject(runtime) and (not verdict["obstacle"] or verdict["boot"] == _boot_id()):
            return True, verdict["obstacle"]
    return False, None


def run_trial(state: Path, again: bool = False, patience: float = _PATIENCE) -> str | None:
    """Why microVMs do not work here, if they do not. Boots one to find out, once, or ``again``."""
    try:
        runtime = _check_supplies(state)
    except SandboxError as error:
        return str(error)
    with locked(_verdict_file(state).with_suffix(".lock")):
        known, obstacle = known_obstacle(state)
        if again or not known:
            obstacle, balloon = _boot(runtime, state, patience)
            verdict = {"of": _subject(runtime), "boot": _boot_id(), "obstacle": obstacle, "balloon": balloon}
            file = _verdict_file(state)
            write_file(file, json.dumps(verdict).encode(), draft=file.with_suffix(".draft"))
    return obstacle


def has_balloon(state: Path) -> bool:
    """After a trial that passed: whether its guest could give memory back."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads(_verdict_file(state).read_text())["balloon"])
    return False


def refusal(state: Path) -> str | None:
    """Why the installed runtime is refused, if nothing else is known to stand in a microVM's way."""
    try:
        _check_supplies(state)
    except SandboxError as error:
        return str(error) if isinstance(error, BadRuntime) else None
    return None


def kvm_obstacle() -> str | None:
    """Why this user cannot use KVM at all, if that is so."""
    if page_size.obstacle():
        return "Firecracker supports only a Linux with 4 KiB pages."
    if not os.path.exists(_KVM):
        return (
            f"This machine has no {_KVM}. Turn on virtualisation in its firmware or, if it is a virtual "
            "machine itself, nested virtualisation."
        )
    if not os.access(_KVM, os.R_OK | os.W_OK):
        return f"This user may not open {_KVM}. Join the group that owns it, and log in again."
    return None


def _check_supplies(state: Path) -> Runtime:
    if obstacle := kvm_obstacle():
        raise SandboxError(obstacle)
    find_mke2fs()
    return find_runtime(state)


def _verdict_file(state: Path) -> Path:
    return state / "runtimes" / "trial.json"


def _subject(runtime: Runtime) -> str:
    """What a verdict holds for. Several machines may share one home folder."""
    grant = apparmor.grant_stamp() + " permitted" * apparmor.is_permitted()
    return repr([_FORMAT, runtime.identity(), tuple(os.uname()), os.geteuid()]) + grant


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _boot(runtime: Runtime, state: Path, patience: float) -> tuple[str | None, bool]:
    """The obstacle, and whether the guest has a driver for the balloon."""
    with tempfile.TemporaryDirectory(dir=_verdict_file(state).parent, prefix="trial-") as temporary:
        folder = Path(temporary)
        disk.build_layers([disk.trial_tree(_SCRIPT)], folder, folder)
        layers = disk.held_by(folder)
        readable = {layer.name: layer for layer in layers}
        saved = {name: folder / name for name in SAVED}
        first, second = (private_directory(folder / name) for name in ("first", "second"))
        step = "boot"
        try:
            vmm = Vmm(Jail(runtime, first, readable | boot_files(runtime), saved), patience)
            with vmm.ending():
                vmm.boot(layers, 1, _MEMORY_MIB)
                vmm.await_words(_ALIVE.encode())
                step = "come back from a snapshot"
                vmm.save()
            vmm = Vmm(Jail(runtime, second, readable | saved), patience)
            with vmm.ending():
                vmm.load()
                vmm.await_words(_ALIVE.encode())
                return None, vmm.has_said(_BALLOON.encode())
        except SandboxError as error:
            return f"A trial microVM did not {step} (`jupyter sandbox doctor` tries again). {error}", False
