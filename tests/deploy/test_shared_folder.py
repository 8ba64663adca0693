"""A project on a disk that ignores letter case, as a folder that a Mac or Windows shares does."""

import os
import subprocess

import pytest

from kernel_provisioner import Sandbox
from kernel_provisioner.undo.spellings import REASON

FILES = {"a.txt": "a", "b.txt": "b", "data/c": "c", "plain": "p"}
RESPELL = """
import os
os.rename("a.txt", "t"); os.rename("t", "A.txt")
open("b.txt", "a").write("1"); open("B.txt", "a").write("2")
open("plain", "w").write("changed")
"""


@pytest.fixture
def project(sandbox_home, tmp_path):
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    image.touch()
    os.truncate(image, 16 << 20)
    subprocess.run(["mkntfs", "--force", "--quick", image], check=True, capture_output=True)
    subprocess.run(["lowntfs-3g", "-o", "ignore_case", image, disk], check=True)
    try:
        for name, text in (FILES | {".env": "SECRET=1", ".vscode/tasks.json": "{}"}).items():
            (disk / name).parent.mkdir(exist_ok=True)
            (disk / name).write_text(text)
        subprocess.run(["git", "init", "--quiet", disk], check=True)
        assert (disk / ".ENV").exists()
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def contents(project):
    return {name: (project / name).read_text() for name in FILES}


def test_no_spelling_passes_a_rule_and_undo_removes_nothing_by_another_spelling(project):
    with Sandbox(project=project, pool_size=0, preload="off") as box:
        assert box.run("open('.ENV').read()").error.name == "FileNotFoundError"
        for name in (".GIT/Hooks/pre-commit", ".Git/CONFIG", ".VSCode/Tasks.json"):
            assert box.run(f"open({name!r}, 'w')").error.name == "PermissionError"
        assert box.run(RESPELL + "os.rename('data', 't'); os.rename('t', 'Data')").ok
        undone = box.undo()
    assert contents(project) == FILES | {"b.txt": "b12"}
    assert {each.unrestorable for each in undone.left} == {REASON}


def test_apply_removes_nothing_by_another_spelling(project):
    with Sandbox(project=project, project_mode="staged", pool_size=0, preload="off") as box:
        assert box.run(RESPELL).ok
        applied = box.apply()
    assert contents(project) == FILES | {"plain": "changed"}
    assert {each.unrestorable for each in applied.left} == {REASON}
