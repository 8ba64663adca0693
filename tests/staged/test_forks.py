"""A fork's layer shows the project as it was, whatever sandboxes do to the project afterwards."""

import os
import subprocess

import pytest

from kernel_provisioner import SandboxError, staged
from kernel_provisioner.system.paths import remove_tree
from kernel_provisioner.undo import Conflict
from kernel_provisioner.undo import positions as positions_of
from tests.gates.files.gate import plant, snapshot

FILES = {"a.txt": "a\n", "b.txt": "b\n", "d/c.txt": "c\n", "d/e/f.txt": "f\n", "big": "x" * 2_000_000}


def fork(new_gate, parent, name, positions, view=None, limit=None):
    staged.seed(parent.state, name, parent.name, [str(parent.project)], positions, view, limit)
    return new_gate(name)


def point(gate, cell):
    gate.cell()
    positions = positions_of(gate.state / "undo" / gate.name)
    gate.cell(cell)
    return positions


def test_a_fork_shows_the_project_as_it_was_and_its_changes_are_its_own(new_gate, project):
    plant(project, FILES)
    parent = new_gate("parent", project_mode="rw")
    parent.shell("echo one >> a.txt; echo made > made.txt")
    positions, then = point(parent, 2), snapshot(project)
    parent.shell("echo two >> a.txt; rm made.txt; mv d/e moved; echo y >> big; mkdir new; echo n > new/n")

    one, other = (fork(new_gate, parent, name, positions) for name in ("one", "other"))
    assert snapshot(one.inside) == then
    assert one.diff() == {}

    with open(one.inside / "b.txt", "rb", buffering=0) as held:
        number = os.fstat(held.fileno()).st_ino
        parent.shell("printf B | dd of=b.txt conv=notrunc; chmod 700 d; rm d/c.txt; echo l > new/late")
        assert held.read() == b"b\n"
        assert os.stat(one.inside / "b.txt").st_ino == number
    other.shell("echo sibling > sibling.txt")
    other.apply()
    parent.undo(1)
    assert (project / "sibling.txt").exists() and (project / "a.txt").read_text() == "a\n"
    assert snapshot(one.inside) == then

    one.shell("echo fork >> a.txt; echo own > d/own.txt; mkdir new")
    assert os.listdir(one.inside / "new") == []
    assert one.diff() == {"a.txt": "modified", "d/own.txt": "added", "new": "added"}
    assert " one\n+fork\n" in one.patch()
    with pytest.raises(Conflict, match=r"a\.txt"):
        one.apply()
    one.apply("d")
    one.discard()
    assert snapshot(one.inside) == then | {"d/own.txt": snapshot(project)["d/own.txt"]}

    one.layer.retire()
    parent.shell("echo after > after.txt")
    assert not (one.layer.folder / "base/project/files/after.txt").exists()
    assert "after.txt" not in (one.layer.folder / "base/project/frozen").read_text()
    assert not (other.inside / "after.txt").exists()


def test_a_copy_of_the_view_shows_the_same_and_never_overwrites_in_silence(new_gate, project, tmp_path):
    plant(project, FILES)
    parent = new_gate("parent")
    parent.shell("echo one >> a.txt; rm b.txt; ln d/c.txt twin; mkdir shut; touch shut/x; chmod 500 shut")
    positions, then, changes = point(parent, 2), snapshot(parent.inside), parent.diff()
    subprocess.run(["cp", "-a", parent.layer.view, saved := tmp_path / "saved"], check=True)
    parent.shell("echo two >> a.txt; echo two >> d/e/f.txt")
    parent.apply()

    child = fork(new_gate, parent, "child", positions, saved)
    assert (snapshot(child.inside), child.diff()) == (then, changes)
    assert os.path.samefile(child.inside / "twin", child.inside / "d/c.txt")
    grandchild = fork(new_gate, child, "grandchild", {}, child.layer.view)
    assert snapshot(grandchild.inside) == then

    parent.stop()
    remove_tree(parent.layer.view)
    subprocess.run(["cp", "-a", saved, parent.layer.view], check=True)
    rewound = new_gate("parent")
    assert (rewound.inside / "a.txt").read_text() == "a\none\n"
    with pytest.raises(Conflict, match=r"a\.txt"):
        rewound.apply()
    assert (project / "a.txt").read_text() == "a\none\ntwo\n"


def test_what_cannot_be_kept_for_a_fork_is_an_error_and_never_other_data(new_gate, project):
    plant(project, FILES)
    parent = new_gate("parent", project_mode="rw", undo_max_size=1 << 20)
    small = fork(new_gate, parent, "small", {}, limit=1000)
    parent.shell("echo new > big")
    with pytest.raises(OSError, match="Input/output"):
        (small.inside / "big").read_bytes()
    with pytest.raises(SandboxError, match="cannot have big as it was"):
        fork(new_gate, parent, "late", {})
    assert not staged.Layer(parent.state, "late").folder.exists()


def test_a_copy_of_a_hidden_files_other_name_stays_hidden(new_gate, project):
    plant(project, {".env": "KEY=1", "d/x": ""})
    os.link(project / ".env", project / "d/alias")
    parent = new_gate("parent", project_mode="rw")
    child, plain = fork(new_gate, parent, "child", {}), new_gate("plain")
    assert plain.shell("mv d e; cat e/alias", check=False).returncode
    parent.shell("mv d e")
    assert "KEY" not in child.shell("cat d/alias", check=False).stdout
