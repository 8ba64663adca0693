"""A project on a disk that ignores letter case, as a folder that a Mac or Windows shares does."""

import os
import random
import subprocess
from contextlib import suppress

import pytest

from kernel_provisioner import Sandbox
from kernel_provisioner.undo import patches, redo, step, undo
from kernel_provisioner.undo.spellings import REASON
from tests.undo.guest import Guest, fill

FILES = {"a.txt": "a", "b.txt": "b", "data/c": "c", "plain": "p"}
SHORT_NAMES = {".git": "GIT~1", "a~b.ipynb": "A~B~1.IPY"}  # Windows gives these to long names.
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


def test_no_spelling_passes_a_rule_or_is_beyond_undo_and_rewind(project):
    (project / "a~b.ipynb").touch()
    for name, short in SHORT_NAMES.items():
        os.setxattr(project / name, "system.ntfs_dos_name", short.encode())
    with Sandbox(project=project, pool_size=0, preload="off") as box:
        for short in SHORT_NAMES.values():
            assert (project / short).exists() and not box.run(f"import os; os.stat({short!r})").ok, short
        assert box.run("open('.ENV').read()").error.name == "FileNotFoundError"
        for name in (".GIT/Hooks/pre-commit", ".Git/CONFIG", ".VSCode/Tasks.json"):
            assert box.run(f"open({name!r}, 'w')").error.name == "PermissionError"
        point = box.checkpoint()
        assert box.run(RESPELL + "os.rename('data', 't'); os.rename('t', 'Data')").ok
        assert box.undo().complete and contents(project) == FILES
        assert box.run("open('A.TXT', 'w').close(); os.remove('a.txt'); os.rename('b.txt', 'A.txt')").ok
        box.rewind(point)
    assert contents(project) == FILES


def picture(root):
    return {
        str(each.relative_to(root)).lower(): each.is_file() and each.read_text() for each in root.rglob("*")
    }


def operate(guest, rng):
    def respelt(path):
        return "/".join(rng.choice([name, name, name.upper()]) for name in path.split("/"))

    now = picture(guest.project)
    old = rng.choice(sorted(now.keys() - {"cell1", "cell2"}) or ["a"])
    new = rng.choice(["", *(f"{name}/" for name in sorted(now) if now[name] is False)]) + rng.choice("adz")
    operations = [
        lambda: now.get(old) is not False and guest.write(respelt(old), "x", rng.choice("wa")),
        lambda: new not in now and guest.write(respelt(new), "y"),
        lambda: new not in now and guest.mkdir(respelt(new)),
        lambda: not f"{new}/".startswith(f"{old}/") and guest.rename(respelt(old), respelt(new)),
        lambda: guest.remove_all(respelt(old)),
        guest.recorder.settle,
    ]
    with suppress(OSError):
        rng.choice(operations)()


def test_random_changes_under_random_spellings_are_undone_and_redone(project, tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "BLOCK", 2)
    for seed in range(int(os.environ.get("UNDO_SEEDS", 30))):
        monkeypatch.setattr(step, "SPARE_SIZE", (-1, 100)[seed % 2])  # Each file may count as large.
        monkeypatch.setattr(step, "WHOLE_SIZE", (-1, 100)[seed % 3 == 0])
        (base := project / str(seed)).mkdir()
        guest, rng, starts = Guest(base, store=tmp_path / str(seed)), random.Random(seed), []
        fill(guest.project, {"a": "one", "b": "two", "d/c": "three"})
        for _ in range(2):
            starts.append(picture(guest.project))
            with guest:
                guest.write(f"cell{guest.cell}", "")
                for _ in range(rng.randint(1, 6)):
                    operate(guest, rng)
        guest.recorder.close()
        end, cell = picture(guest.project), rng.randint(1, 2)
        assert undo(guest.store, cell).complete and picture(guest.project) == starts[cell - 1], seed
        assert redo(guest.store).complete and picture(guest.project) == end, seed


def test_apply_removes_nothing_by_another_spelling(project):
    with Sandbox(project=project, project_mode="staged", pool_size=0, preload="off") as box:
        assert box.run(RESPELL).ok
        applied = box.apply()
    assert contents(project) == FILES | {"plain": "changed"}
    assert {each.unrestorable for each in applied.left} == {REASON}
