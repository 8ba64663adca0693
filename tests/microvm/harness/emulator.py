"""The emulated machine."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from kernel_provisioner.system.linux import die_with_parent

from . import supplies

# A disk that is kept between runs, one for each checkout, so that snapshots need not be made again.
KEPT = Path("/tmp/kept")

_MEMORY = "6G"
_DISK_SIZE = 40 << 30  # Sparse.

_INIT = """
mkdir /host /changes
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o xino=on,lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
mkdir /layers
cd /layers
for disk in /dev/vd[b-z]; do mkdir ${{disk#/dev/}}; mount -t squashfs -o ro $disk ${{disk#/dev/}}; done
mount -t overlay -o xino=on,lowerdir=$(echo * | tr ' ' :) layers /layers
cd /
for folder in {folders}; do mount --bind "/layers$folder" "/root$folder"; done
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
echo 0 > /root/sys/module/kvm/parameters/halt_poll_ns
mount -t cgroup2 cgroup /root/sys/fs/cgroup
echo +cpu +cpuset +memory +pids > /root/sys/fs/cgroup/cgroup.subtree_control
mount -t tmpfs -o mode=755 run /root/run
mkdir -p /root{kept} /dev/pts /dev/shm
mount -t ext4 -o noinit_itable,discard /dev/vda /root{kept}
rm -rf /root{kept}/tmp
mkdir -m 1777 /root{kept}/tmp
mount -t devpts -o ptmxmode=666 pts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
chmod 666 /dev/kvm /dev/fuse
ip link set lo up
stty -F /dev/ttyS0 -onlcr
cp /bin/busybox /root/run/busybox
cat > /root/run/init <<'END-OF-INIT'
cd {folder}
/usr/bin/env -i {command} < /dev/null
echo $? > /dev/ttyS1
/run/busybox sync
/run/busybox reboot -f
END-OF-INIT
mount --move /dev /root/dev
exec switch_root /root /run/busybox sh /run/init
"""


def _confine(number):
    """Keep all of QEMU's threads on one core, or a busy microVM hangs or resets within minutes.

    The likely cause is that QEMU 10.0 changes a CPU's pending interrupts without a lock at each nested exit.
    """
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    os.sched_setaffinity(0, {cores[number % len(cores)]})
    die_with_parent()


def run(command, variables, disk, layers, folders, number=0, output=None):
    """Run ``command`` as root in a fresh emulated machine, in this folder. Returns its exit status.

    Its temporary files go on ``disk``. It reads ``folders`` from ``layers``, which is far faster than 9P.
    Machines that run at once have different numbers.
    """
    folder = os.getcwd()
    words = [*(f"{name}={value}" for name, value in variables.items()), f"TMPDIR={KEPT}/tmp", *command]
    script = _INIT.format(
        kept=KEPT, folders=shlex.join(folders), folder=shlex.quote(folder), command=shlex.join(words)
    )
    return boot(script, disk, layers, number, output)


def boot(script, disk, layers, number=None, output=None):
    """Boot with ``script`` as init. Returns the exit status that the machine writes to its second port.

    A machine that runs microVMs needs a ``number``, which chooses its core.
    """
    with tempfile.TemporaryDirectory() as work:
        if not disk.exists():
            with open(disk, "wb") as file:
                file.truncate(_DISK_SIZE)
            lazy = "lazy_itable_init,lazy_journal_init"
            subprocess.run(
                ["mke2fs", "-qFt", "ext4", "-E", lazy, disk], env=supplies.environment(), check=True
            )
        Path(work, "initrd").write_bytes(supplies.initrd(supplies.HOST_KERNEL, script))
        options = {
            "-accel": "tcg,tb-size=1024",
            "-cpu": "max",
            "-m": _MEMORY,
            "-nic": "none",
            "-display": "none",
            "-kernel": supplies.HOST_KERNEL / "vmlinuz",
            "-initrd": Path(work, "initrd"),
            "-append": "console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off nokaslr no_timer_check",
            "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            "-drive": f"file={disk},format=raw,if=virtio,cache=unsafe,discard=unmap",
        }
        qemu = [supplies.TOOLS / "usr/bin/qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        for firmware in ("qemu", "seabios"):
            qemu += ["-L", supplies.TOOLS / "usr/share" / firmware]
        qemu += [word for option in options.items() for word in option]
        for layer in layers:
            qemu += ["-drive", f"file={layer},format=raw,if=virtio,readonly=on"]
        qemu += ["-serial", "stdio", "-serial", f"file:{work}/status"]
        subprocess.run(
            qemu,
            stdin=subprocess.DEVNULL,
            stdout=output,
            env=supplies.environment(),
            preexec_fn=die_with_parent if number is None else lambda: _confine(number),
            check=True,
        )
        status = Path(work, "status").read_text().strip()
    if not status:
        raise SystemExit("The emulated machine stopped before the command ended.")
    return int(status)
