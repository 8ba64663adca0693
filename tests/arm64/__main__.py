import compileall
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernel_provisioner.system.linux import die_with_parent
from tests.initrd import boot_archive
from tests.kernels import ROOT

from . import supplies

_CHECKOUT = "/work/checkout"
_VARIABLES = {
    "PATH": "/opt/venv/bin:/usr/bin:/usr/sbin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "NO_COLOR": "1",
    "TZ": "UTC",  # As one test has it, which would otherwise need a snapshot of its own.
    "SANDBOX_TEST_EMULATED": "1",
}

# The disks are numbered from the last that QEMU is given.
_INIT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
mount -t ext4 -o noinit_itable /dev/vdb /root
mkdir -p /root{checkout} /dev/pts /dev/shm
mount -t ext4 /dev/vda /root{checkout}
cp -a /root{checkout}/build/installed/* /root/opt/venv
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t cgroup2 cgroup /root/sys/fs/cgroup
echo +cpu +cpuset +memory +pids > /root/sys/fs/cgroup/cgroup.subtree_control
mount -t devpts -o ptmxmode=666 pts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
chmod 666 /dev/fuse
hostname arm64
ip link set lo up
stty -onlcr
cp /bin/busybox /root/busybox
cat > /root/init <<'END-OF-INIT'
/usr/sbin/ldconfig
cd {checkout}
/usr/bin/env -i {command} < /dev/null
echo "{ended} $?"
/busybox poweroff -f
END-OF-INIT
mount --move /dev /root/dev
exec switch_root /root /busybox sh /init
"""
_ENDED = "The command on arm64 ended with status"


def _copy_checkout(target):
    """What git does not ignore, and the files that an editable install of it adds to an environment."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name)
    for name in ("guest", "kernel_provisioner", "tests"):
        compileall.compile_dir(target / name, quiet=1, stripdir=target, prependdir=_CHECKOUT)
    (target / "build/state/runtimes").mkdir(parents=True)  # As `setup` would leave it.
    (target / "build/state/runtimes/runsc").symlink_to("/usr/bin/runsc")
    installed, venv = target / "build/installed", Path(sys.prefix)
    site = installed / Path(supplies.SITE_PACKAGES).relative_to("opt/venv")
    about = next(venv.glob("lib/*/site-packages/jupyter_sandbox-*.dist-info"))
    shutil.copytree(about, site / about.name)
    (site / "jupyter_sandbox.pth").write_text(_CHECKOUT)
    shutil.copytree(ROOT / "deploy/kernels", installed / "share/jupyter/kernels")
    shutil.copytree(
        ROOT / "deploy/jupyter_server_config.d", installed / "etc/jupyter/jupyter_server_config.d"
    )
    (installed / "bin").mkdir()
    for script in venv.glob("bin/jupyter-sandbox*"):
        copy = Path(shutil.copy(script, installed / "bin"))
        copy.write_text("#!/opt/venv/bin/python\n" + copy.read_text().partition("\n")[2])


def _initrd(kernel, command):
    """A cpio archive, whose init mounts the two disks and runs ``command``."""
    words = shlex.join([*(f"{name}={value}" for name, value in _VARIABLES.items()), *command])
    init = _INIT.format(checkout=_CHECKOUT, command=words, ended=_ENDED)
    return boot_archive(init, kernel / "busybox", kernel)


def main(command):
    kernel = supplies.KERNELS[command.pop(0)[2:] if command[0] == "--16k" else "4k"]
    supplies.fetch()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        _copy_checkout(work / "checkout")
        supplies.make_disk(work / "checkout", work / "disk", "1G")
        (work / "initrd").write_bytes(_initrd(kernel, command))
        options = {
            "-machine": "virt",
            "-accel": "tcg,tb-size=1024",
            # The machine's clock counts instructions, so no timeout depends on how slow the emulator is.
            "-icount": "shift=0",
            "-cpu": "neoverse-n1",
            "-m": "4G",
            "-nic": "none",
            "-display": "none",
            "-serial": "stdio",
            "-kernel": kernel / "vmlinuz",
            "-initrd": work / "initrd",
            "-append": "console=ttyAMA0 quiet loglevel=2 panic=-1 mitigations=off nokaslr",
        }
        qemu = [supplies.TOOLS / "usr/bin/qemu-system-aarch64", "-nodefaults", "-no-reboot"]
        qemu += [word for option in options.items() for word in option]
        for name, disk in {"system": supplies.SYSTEM / "disk", "checkout": work / "disk"}.items():
            qemu += ["-drive", f"file={disk},format=raw,if=none,id={name},snapshot=on"]
            qemu += ["-device", f"virtio-blk-device,drive={name}"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        said = b""
        with subprocess.Popen(
            qemu, env=supplies.environment(), preexec_fn=die_with_parent, **streams
        ) as machine:
            while chunk := machine.stdout.read1():
                os.write(1, chunk)
                said = (said + chunk)[-1000:]
    _, ended, status = said.decode(errors="replace").rpartition(_ENDED)
    return int(status.split()[0]) if ended else "The emulated machine stopped before the command ended."


sys.exit(main(sys.argv[1:]))
