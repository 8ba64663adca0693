"""Inside one microVM: its disks, and what the agent reports from beyond the kernel's reach."""

import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path


def reported(kernel, type, code):
    """The records of one cell, which are all in the log by the time that it has ended."""
    kernel.value(code)
    cell = kernel.records("cell")[-1]["cell"]
    return [each for each in kernel.records(type) if each["cell"] == cell and each["source"] == "guest"]


def test_there_is_no_network_card(kernel):
    kinds = kernel.value(
        "import glob; {open(p).read().strip() for p in glob.glob('/sys/bus/virtio/devices/*/device')}"
    )
    assert kinds == {"0x0002", "0x0005", "0x0013"}  # Disks, the balloon and vsock.


def test_linux_reads_from_the_layers_what_the_host_has(kernel):
    crowded = Path(sysconfig.get_path("platlib"))
    large = max((crowded / "numpy/_core").glob("*.so"), key=lambda path: path.stat().st_size)
    code = f"import hashlib, os; hashlib.md5(open('{large}', 'rb').read()).hexdigest(), os.stat('{large}')[8]"
    assert kernel.value(code) == (hashlib.md5(large.read_bytes()).hexdigest(), int(large.stat().st_mtime))
    assert kernel.value(f"sorted(os.listdir('{crowded}'))") == sorted(os.listdir(crowded))


def test_extension_modules_find_their_libraries(kernel):
    assert kernel.value("import bz2, lzma, numpy; int(numpy.ones(3) @ numpy.ones(3))") == 3


def test_the_everyday_tools_work_and_git_works_in_the_project(kernel):
    subprocess.run(["git", "init", "-q", "--template=", kernel.project / "repo"], check=True)
    script = (
        "cd repo && echo hi > f && git add f"
        " && git -c user.name=A -c user.email=a@example.org commit -qm first && curl -s file://$PWD/f"
    )
    result = kernel.run(f"import subprocess; subprocess.getoutput({script!r})")
    assert result.text == "'hi'"
    log = subprocess.run(["git", "log", "--format=%s"], cwd=kernel.project / "repo", capture_output=True)
    assert log.stdout == b"first\n"
    assert kernel.value("import ssl; len(ssl.create_default_context().get_ca_certs())") > 50


def test_a_command_is_reported_with_its_own_arguments(kernel):
    long = "x" * 20_000
    call = f"subprocess.run(['other name', 'a b', '', {long!r}], executable='/bin/true', cwd='/tmp')"
    code = f"import subprocess; _ = {call}"
    (record,) = reported(kernel, "exec", code)
    assert (record["argv"], record["path"], record["cwd"]) == (
        ["other name", "a b", "", long],
        "/bin/true",
        "/tmp",
    )


def test_scratch_changes_are_reported_in_order(kernel):
    # Two cells, since Linux merges the changes to one file while they wait to be read.
    make = (
        "import os, shutil\n"
        "os.makedirs('/tmp/a/b')\n"
        "with open('/tmp/a/b/f', 'wb', 0) as f:\n"
        "    for _ in range(50): f.write(b'x')"
    )
    change = "os.rename('/tmp/a', '/tmp/c'); os.chmod('/tmp/c/b/f', 0o700); shutil.rmtree('/tmp/c')"
    seen = [(each["op"], each["path"]) for code in (make, change) for each in reported(kernel, "file", code)]
    assert seen == [
        *[("mkdir", "/tmp/a"), ("mkdir", "/tmp/a/b"), ("create", "/tmp/a/b/f"), ("write", "/tmp/a/b/f")],
        *[("rename", "/tmp/a"), ("chmod", "/tmp/c/b/f")],
        *[("delete", "/tmp/c/b/f"), ("delete", "/tmp/c/b"), ("delete", "/tmp/c")],
    ]


def test_a_flood_of_changes_loses_no_record(kernel):
    code = "import os\nfor n in range(200): os.mkdir(f'/tmp/flood{n}')"
    assert [each["path"] for each in reported(kernel, "file", code)] == [f"/tmp/flood{n}" for n in range(200)]


def test_the_kernel_cannot_reach_the_agent_or_its_instruments(kernel):
    for attempt in (
        "os.kill(1, 0)",
        "open('/proc/1/mem', 'rb')",
        "open('/dev/vdb', 'rb')",
        "open('/sys/fs/cgroup/cgroup.procs', 'w')",
        "open('/sys/fs/cgroup/kernel/memory.max', 'w')",
        "os.setuid(0)",
    ):
        assert kernel.raises(f"import os; {attempt}") == "PermissionError", attempt
    assert kernel.value("import ctypes; ctypes.CDLL(None).unshare(0x10000000)") == -1
    assert kernel.value("open('/proc/sys/user/max_user_namespaces').read()") == "0\n"
