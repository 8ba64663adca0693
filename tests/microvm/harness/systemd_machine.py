"""An emulated machine that is like a server: Debian 13, with systemd as pid 1, AppArmor 4, sshd and sudo.

Its packages are only unpacked, so the boot does by hand the little that their scripts would have done. This
machine's Python environment and our sources lie at their own paths, and belong to root. Nothing is kept.
"""

import os
import shlex
import tempfile
from pathlib import Path

from . import emulator, supplies

# Each unit costs an emulated boot a second, and no test needs these.
_MASKED = """
dev-hugepages.mount dev-mqueue.mount modprobe@.service proc-sys-fs-binfmt_misc.automount run-lock.mount
sys-fs-fuse-connections.mount sys-kernel-debug.mount sys-kernel-tracing.mount systemd-hwdb-update.service
systemd-journal-catalog-update.service systemd-journal-flush.service systemd-modules-load.service
systemd-random-seed.service systemd-remount-fs.service systemd-sysctl.service systemd-update-done.service
systemd-tmpfiles-setup-dev-early.service systemd-tmpfiles-setup-dev.service timers.target
"""

_INIT = """
mkdir /layers /changes /disk
cd /layers
for disk in /dev/vd[b-z]; do mkdir ${{disk#/dev/}}; mount -t squashfs -o ro $disk ${{disk#/dev/}}; done
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
lower=$(echo * | tr ' ' :)
mount -t overlay -o xino=on,lowerdir=$lower,upperdir=/changes/upper,workdir=/changes/work root /root
cd /root
mount -t ext4 -o noinit_itable /dev/vda /disk
for folder in home var; do mkdir -p $folder; cp -a $folder /disk; mount --bind /disk/$folder $folder; done
mkdir -p opt usr/local/bin usr/local/lib
chmod 1777 tmp var/tmp
chmod 666 /dev/fuse
chmod 4755 usr/bin/sudo
cp /bin/busybox usr/local/busybox
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
cp usr/share/libc-bin/nsswitch.conf etc/
echo 0123456789abcdef0123456789abcdef > etc/machine-id
echo server > etc/hostname
echo 127.0.0.1 localhost server > etc/hosts
for kind in auth account password session; do echo $kind required pam_permit.so > etc/pam.d/common-$kind; done
cp etc/pam.d/common-session etc/pam.d/common-session-noninteractive
echo session optional pam_systemd.so >> etc/pam.d/common-session
# The other profiles are for programs that are not here, and take long to compile.
find etc/apparmor.d -maxdepth 1 -type f ! -name runc | xargs rm
for unit in {masked}; do ln -s /dev/null etc/systemd/system/$unit; done
printf '[Manager]\\nDefaultTimeoutStartSec=600\\n' > etc/systemd/system.conf
rm usr/lib/systemd/*-generators/*
cat > etc/command <<'END-OF-COMMAND'
cd {folder}
stty -onlcr < /dev/ttyS0
/usr/bin/env -i {command} < /dev/null > /dev/ttyS0 2>&1
echo $? > /dev/ttyS1
/usr/local/busybox reboot -f
END-OF-COMMAND
cat > etc/systemd/system/command.service <<'END-OF-UNIT'
[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service apparmor.service
After=dbus.service systemd-logind.service systemd-user-sessions.service apparmor.service
[Service]
ExecStart=/bin/sh /etc/command
END-OF-UNIT
mount --move /dev dev
exec switch_root /root /usr/lib/systemd/systemd --unit=command.service --service-watchdogs=no
"""


def run(command, variables, layers):
    """Run ``command`` there as a service of root's, in this folder. ``layers`` lie beneath Debian's files."""
    words = [*(f"{name}={value}" for name, value in variables.items()), *command]
    script = _INIT.format(
        folder=shlex.quote(os.getcwd()), command=shlex.join(words), masked=" ".join(_MASKED.split())
    )
    with tempfile.TemporaryDirectory() as work:
        return emulator.boot(script, Path(work, "disk"), [supplies.SERVER / "root.squashfs", *layers])
