"""Staged projects in a real sandbox, from Python and from the command."""

import json
import os
import re
import subprocess

import pytest

from kernel_provisioner import Sandbox, SandboxError, audit
from kernel_provisioner.policy import resolve
from kernel_provisioner.supervisor import cleanup
from tests.gates.files.gate import plant, snapshot
from tests.kernels import ROOT, command, eventually

COMMIT = "git add -A && git -c user.name=Ada -c user.email=ada@example.org commit -qm"


def test_the_edit_comes_first_and_its_patch_applies(sandbox_home, project, tmp_path):
    plant(project, {"m.py": "X = 1\n", "test_m.py": "import m\ndef test_x(): assert m.X == 2\n"})
    subprocess.run(
        f"git init -q && {COMMIT} one && git clone -q . ../clone", shell=True, cwd=project, check=True
    )
    with Sandbox(project=project) as box:
        assert box.shell(f"sed -i s/1/2/ m.py && python -m pytest -q && {COMMIT} two").exit_code == 0
        for call in (box.apply, box.discard):
            with pytest.raises(SandboxError, match='project_mode = "staged"'):
                call()
    first, *others = box.diff()
    assert first.path == "m.py" and len(others) > 10
    assert command("diff", box.id, "--patch").stdout == box.patch()
    subprocess.run(["git", "apply"], input=box.patch(), text=True, cwd=tmp_path / "clone", check=True)
    assert subprocess.check_output(["git", "status", "-s"], cwd=tmp_path / "clone") == b" M m.py\n"


def test_changes_wait_through_a_restart_and_the_kernels_end(sandbox_home, project, tmp_path):
    results = tmp_path / "results"
    plant(tmp_path, {"project/a.txt": "a\n", "project/b.txt": "b\n", "results/old": "old\n"})
    before = snapshot(project), snapshot(results)
    with Sandbox(project=project, project_mode="staged", mounts=[f"{results}:rw"]) as box:
        box.shell(f"echo 1 >> a.txt; echo 1 >> b.txt; mv {results}/old {results}/new")
        box.restart()
        second = box.shell(f"cat a.txt {results}/new; echo 2 > {results}/two")
        assert second.stdout == "a\n1\nold\n"
        assert [each.path for each in box.diff(second.cell, only=True)] == [f"{results}/two"]
        assert (snapshot(project), snapshot(results)) == before
        with pytest.warns(RuntimeWarning, match="writable mounts"):
            assert box.patch().count("diff --git") == 2
        with pytest.raises(TypeError, match="paths"):
            box.apply([1])
        assert box.apply([]).restored == []
        assert [each.path for each in box.apply("a.txt").restored] == ["a.txt"]
        plant(project, {"a.txt": "mine\n"})
        assert box.shell("cat a.txt").stdout == "mine\n"

    (listed,) = (
        each
        for each in map(json.loads, command("staged", "--json").stdout.splitlines())
        if each["id"] == box.id
    )
    assert (listed["changes"], listed["running"]) == (4, False)
    done = command("apply", box.id[:8], results)
    assert "Applied 3 changes" in done.stdout and sorted(os.listdir(results)) == ["new", "two"]
    assert box.undo(second.cell + 1).complete and snapshot(results) == before[1]
    assert command("discard", box.id).stdout == "Discarded 4 changes.\n"
    assert box.diff() == [] and (project / "b.txt").read_text() == "b\n"

    log = audit.log_path(sandbox_home, box.id)
    logged = [
        (each["action"], each["detail"])
        for each in audit.LogReader(log).records()
        if each["type"] == "policy"
    ]
    assert logged[0] == ("apply", "1 applied, 0 left: 'a.txt'")
    assert [action for action, _ in logged] == ["apply", "apply", "undo", "discard"]
    os.utime(log, (1, 1))
    assert cleanup.expire(sandbox_home, 10**9) == [box.id]
    assert not (sandbox_home / "staged" / box.id).exists()


def test_a_rewind_brings_back_what_was_staged_with_its_open_files(sandbox_home, project):
    plant(project, {"a.txt": "a\n", "d/b.txt": "b\n"})
    with Sandbox(project=project, project_mode="staged") as box:
        box.run("import os; log = open('a.txt', 'a', 1); log.write('1\\n'); reader = open('d/b.txt')")
        point = box.checkpoint()
        box.run("log.write('2\\n'); os.rename('d', 'e')")
        box.discard()
        box.rewind(point)
        assert (
            box.run("log.write('3\\n'); reader.read(), sorted(os.listdir())").text
            == "('b\\n', ['a.txt', 'd'])"
        )
        with pytest.warns(RuntimeWarning, match="Since a rewind"):
            assert box.diff(1, only=True) == []
        box.apply()
    assert (project / "a.txt").read_text() == "a\n1\n3\n"


def test_a_fork_keeps_its_view_and_hands_over_only_its_own_work(sandbox_home, project):
    plant(project, {"a.txt": "a\n", "b.txt": "b\n"})
    with Sandbox(project=project) as box:
        box.run("open('a.txt', 'a').write('parent\\n'); held = open('b.txt')")
        with box.fork() as fork:
            box.shell("echo later > b.txt; touch later")
            assert fork.run("held.read()").text == "'b\\n'"
            assert fork.shell("echo fork >> a.txt; ls").stdout == "a.txt\nb.txt\n"
        assert [each.path for each in fork.apply().restored] == ["a.txt"]
        assert box.shell("cat a.txt b.txt").stdout == "a\nparent\nfork\nlater\n"
        eventually(lambda: not list(sandbox_home.glob(f"forks/{fork.id}.*")))


def test_a_project_may_ask_for_staging_and_cannot_get_round_it(project, tmp_path):
    def policy(file, **settings):
        (project / "jupyter-sandbox.toml").write_text(f'project_mode = "{file}"')
        return resolve(project, kernelspec=settings, environ={"HOME": str(tmp_path / "home")}).policy

    assert policy("staged").project_mode == "staged"
    with pytest.raises(SandboxError, match="project_mode"):
        policy("rw", project_mode="staged")
    assert policy("ro", project_mode="staged", mounts=["/srv/out:rw"]).mounts == ("/srv/out",)


def test_the_manuals_example(sandbox_home, project, monkeypatch):
    monkeypatch.chdir(project)
    exec(re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/staging.md").read_text())[1], {})
    assert os.listdir(project) == ["model.py"]
