import errno
import subprocess
import sys

import pytest

from kernel_provisioner.backends.obstacles import Facts, diagnose, explain

NO_NAMESPACES = {"namespaces": errno.EPERM}
REFUSED = {"namespaces": errno.EACCES}
MOVED = "unprivileged_userns (enforce)"
APPARMOR = {"kernel.apparmor_restrict_unprivileged_userns": "1"}


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        (Facts(system="Darwin"), "Linux virtual machine"),
        (Facts(machine="riscv64"), "x86-64 or arm64"),
        (Facts(failures=REFUSED, profile=MOVED, uid=7), "\nsudo sh -ec 'n=jupyter-sandbox-userns-7;"),
        (Facts(failures=REFUSED, profile="unconfined", sysctls=APPARMOR), "userns-1000;"),
        (Facts(failures=NO_NAMESPACES, sysctls=APPARMOR), "userns-1000;"),
        (Facts(failures=REFUSED, profile=MOVED, in_service=True), "userns-0;"),
        (Facts(failures=REFUSED, profile=MOVED, in_container=True), "userns-1000;"),
        (Facts(failures=REFUSED, profile=MOVED, in_container=True, loads_profiles=False), "apparmor=NAME"),
        (Facts(failures=REFUSED, profile="snap.jupyter.lab (enforce)", sysctls=APPARMOR), "a snap's"),
        (Facts(failures=NO_NAMESPACES, profile="unconfined", sysctls=APPARMOR), "RestrictNamespaces="),
        (Facts(failures=NO_NAMESPACES, sysctls={"kernel.unprivileged_userns_clone": "0"}), "userns_clone=1"),
        (Facts(failures=NO_NAMESPACES, in_container=True), "seccomp=unconfined"),
        (Facts(failures=NO_NAMESPACES, sysctls=APPARMOR, uid=0), "RestrictNamespaces="),
        (Facts(failures={"mount proc": errno.EPERM}, in_container=True), "systempaths=unconfined"),
        (Facts(failures={"open fuse": errno.ENOENT}), "modprobe fuse"),
        (Facts(failures={"open fuse": errno.EACCES}), "chmod 666 /dev/fuse"),
        (Facts(failures={"open fuse": errno.ENOENT}, in_container=True), "--device /dev/fuse"),
    ],
)
def test_each_obstacle_has_its_remedy(facts, remedy):
    (text,) = diagnose(facts)
    assert remedy in text


def test_what_does_not_get_in_the_way_is_not_reported():
    assert diagnose(Facts(in_container=True, sysctls=APPARMOR)) == []
    assert explain() == []


# Each obstacle is made in namespaces of the test's own, so the machine does not change.
OBSTRUCT = """
import os, pathlib
from kernel_provisioner.system import linux
from kernel_provisioner.backends.obstacles import explain
linux.enter_namespaces(linux.CLONE_NEWUSER)
if os.geteuid():  # We were root, for whom enter_namespaces maps nobody.
    pathlib.Path("/proc/self/setgroups").write_text("deny")
    for name in ("uid_map", "gid_map"):
        pathlib.Path("/proc/self", name).write_text("0 0 1")
{}
print(*explain())
"""


@pytest.mark.parametrize(
    ("obstacle", "says"),
    [
        ("linux.mount('none', '/dev', 'tmpfs')", "Cannot open /dev/fuse (No such file"),
        ("pathlib.Path('/proc/sys/user/max_user_namespaces').write_text('0')", "switched off"),
    ],
)
def test_real_obstacles_are_found(obstacle, says):
    assert says in subprocess.check_output([sys.executable, "-c", OBSTRUCT.format(obstacle)], text=True)
