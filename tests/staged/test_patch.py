"""`git apply` takes the patch, and the result is what the sandbox had."""

import os
import random
import shutil
import subprocess

import pytest

from kernel_provisioner import SandboxError
from tests.gates.files.gate import plant, snapshot

ODD = ["a b", 'q"uo\\te', "tab\there", "new\nline", "é", os.fsdecode(b"\xff"), "-dash", " lead", "trail "]


def as_git_has_it(folder):
    return {
        path: (mode & 0o170100, data)
        for path, (mode, data) in snapshot(folder).items()
        if data is not None and "__pycache__" not in path and ".git/" not in path
    }


def check(gate, copy):
    patch = gate.patch().encode()
    before = as_git_has_it(copy)
    for options, expected in ((), as_git_has_it(gate.inside)), (("--reverse",), before):
        done = subprocess.run(["git", "apply", *options], input=patch, cwd=copy, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert as_git_has_it(copy) == expected


@pytest.mark.parametrize("mode", ["rw", "staged"])
def test_every_kind_of_change(new_gate, project, tmp_path, mode):
    lines = "".join(f"line {number}\n" for number in range(5000))
    names = "edit", "bare", "gone", "run", "both", "to-link", "to-folder", "emptied", "m/one", "m/two", "x/y"
    plant(project, {name: f"{name}\n" for name in names} | {"long": lines, "empty": "", "crlf": "a\r\nb\r\n"})
    plant(
        project, {f"old/{name}": "old\n" for name in ODD} | {"swap1": "1\n", "swap2": "2\n", "hushed": "h\n"}
    )
    (project / "binary").write_bytes(random.Random(1).randbytes(3000))
    (project / "latin").write_bytes(b"caf\xe9\n")
    for name in ("link", "to-file"):
        os.symlink("edit", project / name)
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    gate = new_gate(project_mode=mode)
    gate.shell(
        r"""
        echo more >> edit; printf 'no end' > bare; rm gone empty; chmod +x run both; echo more >> both
        rm to-link to-file to-folder; ln -s edit to-link; echo file > to-file; ln -sf run link
        mkdir to-folder; echo in > to-folder/in; rm -r x; echo file > x; : > emptied; : > 'new empty'
        mv m n; chmod +x n/two; mkdir m; echo again > m/one; mv swap1 t; mv swap2 swap1; mv t swap2
        sed -i 's/line/LINE/; 7d' long; printf 'c\r\n' >> crlf; printf '\0' >> binary; echo é >> latin
        printf '\0\1' > new-binary; head -c 3000 /dev/zero | tr '\0' x > wide; echo '-- a/x' > dashes
        mv hushed said; touch -r said t; printf H | dd of=said conv=notrunc; touch -r t said; rm t
        mkdir __pycache__; echo 1 > __pycache__/x.pyc
        """
    )
    for index, name in enumerate(ODD):
        (gate.inside / name).write_text(name.isascii() * "new\n")
        old = gate.inside / "old" / name
        [old.unlink, lambda: old.chmod(0o755), lambda: old.rename(f"{old} 2")][index % 3]()  # noqa: B023
    check(gate, copy)
    assert "__pycache__" not in gate.patch() and list(gate.diff())[-1] == "__pycache__/x.pyc"
    assert gate.patch("edit").count("diff --git") == 1


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_project_inside_a_repository(new_gate, project, tmp_path, algorithm):
    subprocess.run(["git", "init", "-q", f"--object-format={algorithm}", tmp_path], check=True)
    plant(project, {"text": "a\n", "binary": "\0"})
    gate = new_gate()
    gate.shell("echo b >> text; echo b >> binary")
    staged = as_git_has_it(gate.inside)
    subprocess.run(["git", "apply"], input=gate.patch().encode(), cwd=project, check=True)
    assert as_git_has_it(project) == staged
    assert len(gate.apply().restored) == 2  # The project has them already, which is no conflict.
    assert gate.diff() == {}


def test_a_patch_is_never_short_of_a_file_in_silence(new_gate, project):
    plant(project, {"a": "a\n", "b": "b\n"})
    gate = new_gate(project_mode="rw")
    gate.shell("echo 1 >> a; echo 1 >> b")
    gate.cell()
    plant(project, {"a": "private\n"})
    with pytest.raises(SandboxError, match="'a' cannot be in a patch: it was also changed from outside"):
        gate.patch()
    assert "+1" in gate.patch("b")
