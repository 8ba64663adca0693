"""Staging through a real mount of the gate, and what a person then does with the changes."""

import errno
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from kernel_provisioner import SandboxError
from kernel_provisioner.control import staging
from kernel_provisioner.gates.files.staged import taking
from kernel_provisioner.notebook_marks import Marks
from kernel_provisioner.undo import Conflict, Stopped, copies
from tests.gates.files.gate import plant, refused, snapshot
from tests.kernels import eventually

FILES = {"a.txt": "a\n", "b.txt": "b\n", "d/c.txt": "c\n", "d/e/f.txt": "f\n"}


def stamps(folder):
    return {path: (s := path.lstat()).st_mtime_ns + s.st_ctime_ns for path in (folder, *folder.rglob("*"))}


def test_the_project_is_untouched_and_shows_through(new_gate, project):
    plant(project, FILES | {".env": "KEY=1", "kept/.env": "KEY=2", "n.ipynb": "{}"})
    before, gate = stamps(project), new_gate()
    number = os.stat(gate.inside / "a.txt").st_ino
    gate.shell("echo 1 >> a.txt; rm b.txt; mv d g; chmod 700 g; touch kept; echo 1 > n.ipynb; ln -s a.txt l")
    assert os.stat(gate.inside / "a.txt").st_ino == number
    refused((gate.inside / ".envrc").write_text, "")
    refused(os.symlink, "/etc", gate.inside / "out")
    with pytest.raises(OSError, match="not empty"):
        os.rmdir(gate.inside / "kept")
    assert stamps(project) == before
    assert Marks(gate.state).written(project / "n.ipynb") is None
    assert all(record["staged"] for record in gate.records(area="project"))

    plant(project, {"kept/new.txt": "new"})
    assert sorted(os.listdir(gate.inside)) == ["a.txt", "g", "kept", "l", "n.ipynb"]
    assert os.listdir(gate.inside / "kept") == ["new.txt"]

    shown = snapshot(gate.inside)
    gate.stop()
    again = new_gate()
    assert snapshot(again.inside) == shown
    again.apply()
    assert {path: each for path, each in snapshot(project).items() if ".env" not in path} == shown
    assert Marks(gate.state).written(project / "n.ipynb")


def test_an_open_file_never_leads_to_the_project(new_gate, project):
    plant(project, FILES)
    gate = new_gate()
    with open(gate.inside / "a.txt") as moved, open(gate.inside / "b.txt", "ab", buffering=0) as discarded:
        os.rename(project / "a.txt", project.parent / "outside")
        os.rename(project.parent / "outside", project / "d/a.txt")
        discarded.write(b"1")
        gate.discard()
        before = stamps(project)
        for change in (
            lambda: os.fchmod(moved.fileno(), 0o600),
            lambda: os.utime(moved.fileno(), (1, 1)),
            lambda: os.truncate(f"/proc/self/fd/{moved.fileno()}", 0),
            lambda: discarded.write(b"2"),
        ):
            with pytest.raises(OSError) as caught:
                change()
            assert caught.value.errno == errno.ESTALE
        assert stamps(project) == before


def test_a_file_that_the_host_deleted_and_still_reads_is_not_changed(new_gate, project):
    plant(project, FILES)
    gate = new_gate()
    with open(project / "a.txt") as hosts, open(gate.inside / "a.txt") as guests:
        os.unlink(project / "a.txt")
        with pytest.raises(OSError, match="Stale"):
            os.truncate(f"/proc/self/fd/{guests.fileno()}", 0)
        assert hosts.read() == "a\n"


def test_an_open_file_is_still_written_under_its_other_name(new_gate, project):
    plant(project, FILES)
    os.link(project / "a.txt", project / "d/twin")
    gate = new_gate()
    with open(gate.inside / "a.txt", "ab", buffering=0) as file:
        os.unlink(gate.inside / "a.txt")
        file.write(b"1\n")
    gate.apply()
    assert (project / "d/twin").read_text() == "a\n1\n"


def test_part_is_applied_and_undone_and_conflicts_stop_everything(new_gate, project):
    plant(project, FILES)
    start, gate = snapshot(project), new_gate()
    gate.shell("echo 1 >> a.txt; echo 1 >> b.txt; mkdir -p n/m; echo 1 > n/m/one; echo 2 > n/two; rm -r d/e")
    with pytest.raises(SandboxError, match=r"Nothing has changed at 'd/c\.txt'"):
        gate.apply("a.txt", "d/c.txt")
    done = gate.apply("./n/m/one", str(project / "a.txt"))
    assert [each.path for each in done.restored] == ["a.txt", "n", "n/m", "n/m/one"]
    assert list(gate.diff()) == ["b.txt", "d/e", "d/e/f.txt", "n/two"]
    gate.undo()
    assert snapshot(project) == start and len(gate.diff()) == 8
    gate.undo(redo=True)
    assert len(gate.diff()) == 4

    plant(project, {"b.txt": "mine\n", "d/e/mine": "", "n/two": "mine\n"})
    os.utime(project / "d/e/f.txt")  # A new time is no conflict.
    mine = snapshot(project)
    with pytest.raises(Conflict) as caught:
        gate.apply()
    assert [each.path for each in caught.value.conflicts] == ["b.txt", "d/e", "n/two"]
    assert snapshot(project) == mine
    assert " b\n+1\n" in gate.patch("b.txt")
    gate.cell(2)
    assert [each.path for each in gate.apply(force=True).left] == ["d/e"]
    assert (project / "b.txt").read_text() == "b\n1\n" and os.listdir(project / "d/e") == ["mine"]
    assert gate.undo(force=True).complete
    assert (project / "b.txt").read_text() == "mine\n"


def test_after_an_apply_the_sandbox_sees_a_persons_edits_and_goes_on_from_them(new_gate, project):
    plant(project, FILES)
    gate = new_gate()
    gate.shell("echo 1 >> a.txt; echo 1 >> d/e/f.txt; echo 1 >> b.txt")
    with open(gate.inside / "log", "ab", buffering=0) as log:
        gate.apply()
        log.write(b"still staged")
    gate.shell("echo 2 >> b.txt")
    plant(project, {"a.txt": "mine\n", "b.txt": "mine\n"})
    os.rename(project / "d", project / "g")
    eventually(lambda: sorted(os.listdir(gate.inside)) == ["a.txt", "b.txt", "g", "log"])
    assert gate.shell("echo 2 >> a.txt; cat a.txt b.txt").stdout == "mine\n2\nb\n1\n2\n"
    gate.apply("a.txt", "log")
    assert (project / "a.txt").read_text() == "mine\n2\n" and (project / "log").read_text() == "still staged"


def test_cells_are_told_apart_and_undone_within_the_layer(new_gate, project):
    plant(project, FILES)
    gate = new_gate()
    gate.shell("echo 1 >> a.txt")
    after_one = snapshot(gate.inside)
    gate.cell(2)
    gate.shell("echo 2 >> a.txt; rm -r d")
    assert list(gate.diff(1, only=True)) == ["a.txt"]
    assert gate.diff(2)["d/e/f.txt"] == "deleted"
    assert gate.undo(2).complete
    eventually(lambda: snapshot(gate.inside) == after_one)
    assert gate.diff() == {"a.txt": "modified"}


@pytest.mark.parametrize(
    ("staged", "then", "rule"),
    [
        ("echo 1 >> a.txt", {"jupyter-sandbox.toml": 'protect = ["a.txt"]'}, "a.txt"),
        ("echo 1 > x.secret", {"../home/.jupyter/sandbox.toml": 'hide = ["*.secret"]'}, r"\*.secret"),
        ("echo 1 > d/x.py", {"d/conda-meta/history": ""}, "environment"),
        ("mkdir d/objects; echo 1 > d/HEAD", {"d/refs/x": ""}, "bare repositories"),
        ("ln -s up/../x d/out", {}, "links"),
    ],
)
def test_the_rules_are_those_of_the_project_as_it_now_is(new_gate, project, staged, then, rule):
    plant(project, FILES)
    gate = new_gate()
    gate.shell(f"echo 1 > 0-first; {staged}")
    plant(project, then)
    os.symlink("..", project / "d/up")
    before = stamps(project)
    with pytest.raises(SandboxError, match=f"(?s)Nothing was applied.*rule '{rule}'"):
        gate.apply(force=True)
    assert stamps(project) == before
    gate.apply("0-first")


def test_git_works_throughout(new_gate, project):
    plant(project, FILES)
    gate = new_gate()
    gate.shell("git init -q .; git add .; git commit -qm one; git gc -q")
    gate.apply()
    gate.shell("git config user.name Ada")
    config = gate.layer.view / "project/files/.git/config"
    harmless = config.read_text()
    config.write_text(harmless + "[core]\nfsmonitor = ./run\n")
    with pytest.raises(SandboxError, match="git on the host would obey"):
        gate.apply()
    config.write_text(harmless)
    gate.apply()

    other = new_gate("other")
    other.shell("cp a.txt copy; git add copy; git status")
    assert not list(other.layer.view.rglob("*.pack"))
    assert os.system(f"touch {project}/b.txt; git -C {project} status -s") == 0
    other.apply()
    assert os.popen(f"git -C {project} status -s").read() == "A  copy\n"


def test_a_database_in_use_is_neither_locked_nor_replaced(new_gate, project):
    connect = "import sqlite3; db = sqlite3.connect('x.db'); db.executescript"
    writing = [sys.executable, "-c", f"{connect}('create table t (n); begin immediate'); input('in\\n')"]
    gate = new_gate()
    with subprocess.Popen(writing, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        gate.shell(f"{sys.executable} -c \"{connect}('insert into t values (1)')\"")
        with pytest.raises(SandboxError, match="a program on the host is using"):
            gate.apply()
        host.communicate(b"\n")
    gate.apply()
    with closing(sqlite3.connect(project / "x.db")) as host:
        assert host.execute("select * from t").fetchall() == [(1,)]


def test_staged_changes_count_towards_disk_until_they_are_discarded(new_gate, project, monkeypatch):
    monkeypatch.setattr(taking, "MAX_COPIED_TO_DELETE", 1_000_000)
    plant(project, {"one": "1" * 600_000, "two": "2" * 600_000, "huge": "3" * 2_000_000})
    gate = new_gate(disk=1 << 20)
    gate.shell("echo >> one; rm huge")
    gate.stop()
    gate = new_gate(disk=1 << 20)
    assert "No space left" in gate.shell("echo >> two", check=False).stderr
    assert gate.diff() == {"huge": "deleted", "one": "modified"}
    assert "huge was not copied" in gate.undo().gaps[0]
    gate.discard()
    gate.shell("echo >> two; rm huge")
    gate.apply()
    assert sorted(os.listdir(project)) == ["one", "two"]


def test_an_apply_that_stops_halfway_can_go_on_or_be_undone(new_gate, project, monkeypatch):
    plant(project, FILES)
    start, gate, fill = snapshot(project), new_gate(), copies.fill_from
    gate.shell("echo 1 >> a.txt; echo 1 >> b.txt; rm -r d")

    def full_at_b(source, path, *rest):
        if path == "b.txt":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fill(source, path, *rest)

    for then in (gate.undo, gate.apply):
        with monkeypatch.context() as patch, pytest.raises(Stopped, match=r"b\.txt: No space left"):
            patch.setattr(copies, "fill_from", full_at_b)
            gate.apply()
        assert gate.diff() == {"b.txt": "modified"}
        then()
        assert snapshot(project) == (start if then == gate.undo else snapshot(gate.inside))
    assert staging.waiting(gate.state) == []


def test_a_kernel_that_stops_staging_hides_neither_kind_of_change(new_gate, project):
    gate = new_gate()
    gate.shell("echo 1 > staged")
    gate.stop()
    gate = new_gate(project_mode="rw")
    gate.cell(2)
    gate.shell("echo 2 > direct")
    assert "no longer stages" in gate.notes()[0]
    assert list(gate.diff()) == ["direct", "staged"]
    gate.undo(2)
    gate.apply()
    assert os.listdir(project) == ["staged"]


def test_closed_files_and_folders(new_gate, project):
    plant(project, FILES | {"shut/x": "x\n"})
    (project / "shut").chmod(0o555)
    start, gate = snapshot(project), new_gate()
    gate.shell("echo 1 >> shut/x; echo 1 >> a.txt; chmod 0 a.txt; mkdir n; echo 1 > n/y; chmod 500 n")
    assert gate.patch().count("+1\n") == 3
    staging.apply(gate.state, gate.name, version=staging.reviewed(gate.layer)[1], warn=pytest.fail)
    assert [(project / name).stat().st_mode & 0o777 for name in ("a.txt", "n", "shut")] == [0, 0o500, 0o555]
    assert gate.undo().complete and snapshot(project) == start
    gate.discard()
    assert os.listdir(gate.layer.view / "project/files") == []


def test_a_large_file_that_is_replaced_with_its_size_and_time_is_a_change(new_gate, project, monkeypatch):
    monkeypatch.setattr(taking, "MAX_COPIED_TO_DELETE", 1)
    plant(project, FILES)
    gate = new_gate()
    gate.shell("echo A > new; touch -r a.txt new; chmod --reference a.txt new; mv new a.txt")
    assert gate.diff() == {"a.txt": "modified"}
    gate.apply()
    assert (project / "a.txt").read_text() == "A\n"
