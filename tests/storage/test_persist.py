"""``persist``: who shares a store, what the host does with it, and clearing it."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import msgspec
import pytest

from kernel_provisioner import Sandbox, SandboxError
from kernel_provisioner.control import persisted
from kernel_provisioner.gates.files import claim
from kernel_provisioner.gates.files.tree import Share
from kernel_provisioner.images import host
from kernel_provisioner.storage import persist
from tests.gates.files.gate import plant
from tests.kernels import command, eventually


def wheel(folder, name):
    files = {
        f"{name}.py": "answer = 42",
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return Path(archive.filename).name


@pytest.fixture
def image(sandbox_home):
    return host.load(sys.executable, os.environ["HOME"], sandbox_home)


def test_two_kernels_share_a_store_until_it_is_cleared(start, project, tmp_path):
    one, two = start(persist=True, disk="8MiB"), start(persist=True, disk="8MiB")
    assert two.raises("import daily") == "ModuleNotFoundError"
    assert "[sandbox]" not in one.run(f"%pip install -q --no-index {wheel(project, 'daily')}").stderr
    assert two.value("import importlib; importlib.invalidate_caches(); import daily; daily.answer") == 42
    for text in ("one", "other"):
        one.value(f"open('/home/sandbox/note', 'w').write({text!r})")
        eventually(lambda: two.value("open('/home/sandbox/note').read()") == text)  # noqa: B023

    connect = "import sqlite3; db = sqlite3.connect('/home/sandbox/a.db'); "
    one.value(connect + "db.execute('create table t (x)'); db.commit()")
    assert two.raises(connect + "db.execute('insert into t values (1)'); db.commit()") == "OperationalError"

    one.value("import pathlib; pathlib.Path('/home/sandbox/big').write_bytes(bytes(5 << 20))")
    refused = command("persist", "clear", project)
    assert refused.returncode == 1 and one.id[:8] in refused.stderr and two.id[:8] in refused.stderr
    one.stop()
    two.restart()
    assert two.raises("import pathlib; pathlib.Path('/tmp/more').write_bytes(bytes(5 << 20))") == "OSError"
    two.stop()

    (other := tmp_path / "other").mkdir()
    for kernel in (start(other, persist=True), start(persist=True, project_mode="ro"), start()):
        assert kernel.raises("import daily") == "ModuleNotFoundError"
        assert kernel.value("import os; os.path.exists('/home/sandbox/note')") is False
        kernel.stop()
    assert "5.0 MiB" in command("persist", "list").stdout
    assert "Cleared 5.0 MiB" in command("persist", "clear", cwd=project).stdout
    listed = [
        json.loads(line)["project"] for line in command("persist", "list", "--json").stdout.splitlines()
    ]
    assert str(other) in listed and str(project) not in listed


def test_the_first_install_without_it_gives_a_line_that_works(kernel):
    noted = kernel.run(f"%pip install -q --no-index {wheel(kernel.project, 'daily')}").stderr
    assert 'To keep them, put `persist = ["packages"]` in ~/.jupyter/sandbox.toml' in noted


def test_a_store_that_stops_the_kernel_names_the_way_out(start, project):
    kernel = start(persist="packages")
    kernel.value("import site; folder = site.getsitepackages(['/opt/sandbox-env'])[0]")
    kernel.value("open(folder + '/a.pth', 'w').write('import os; os._exit(1)')")
    kernel.stop(now=False)
    with pytest.raises(SandboxError, match=f"`jupyter sandbox persist clear {project}` removes it"):
        start(persist="packages")


def test_another_python_or_another_folder_sets_the_store_aside(image, project, tmp_path):
    def provide(**changes):
        about = msgspec.structs.replace(persist.describe(str(project), "rw", image, "host"), **changes)
        return persist.provide(tmp_path, about, ("home",), image)

    old, note = provide(python="3.9")
    assert note is None
    (old.path / "home/file").touch()
    new, note = provide()
    assert f"Python has changed from 3.9 to {sys.version_info[0]}.{sys.version_info[1]}" in note
    assert os.listdir(new.path / "home") == [] and (old.path / "home/file").exists()
    assert provide() == (new, None)
    project.rename(tmp_path / "moved")
    project.mkdir()
    other, note = provide()
    assert other.path != new.path and "another folder" in note


def test_the_host_follows_no_link_that_a_guest_left(image, project, tmp_path):
    about = persist.describe(str(project), "rw", image, "host")
    store, _ = persist.provide(tmp_path, about, ("packages",), image)
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("the user's")
    (store.path / "packages/pyvenv.cfg").unlink()
    (store.path / "packages/pyvenv.cfg").symlink_to(outside / "file")
    persist.provide(tmp_path, about, ("packages",), image)
    assert (store.path / "packages/pyvenv.cfg").read_text().startswith("home =")
    size = store.sizes()
    (store.path / "packages/bin").rename(store.path / "packages/was")
    (store.path / "packages/bin").symlink_to(outside)
    with pytest.raises(SandboxError, match="persist clear"):
        persist.provide(tmp_path, about, ("packages",), image)
    assert store.sizes() == size
    store.remove()
    assert [each.read_text() for each in outside.iterdir()] == ["the user's"] and not store.path.exists()


def test_a_temporary_project_cannot_persist(sandbox_home):
    with pytest.raises(SandboxError, match="Name a `project`"), Sandbox(persist=True):
        pass


def test_a_store_is_measured_while_another_kernel_removes_files(tmp_path, monkeypatch):
    plant(store := tmp_path / "store", {"kept/file": "x" * 5000, "unpacked/a": "", "draft": ""})
    walk = claim.walk

    def disturbed(*arguments, **options):
        for path, entry in walk(*arguments, **options):
            if path == "draft":
                (store / path).unlink()
            yield path, entry
            if path == "unpacked":
                shutil.rmtree(store / path)

    monkeypatch.setattr(claim, "walk", disturbed)
    share = Share.open("0", "scratch", str(store), "/home/sandbox", True, persists=True)
    try:
        assert claim.measure(share) == 5000 + 3 * 4096
    finally:
        os.close(share.fd)


def test_clearing_a_project_never_takes_the_store_of_a_folder_above_it(image, tmp_path):
    plant(work := tmp_path / "work", {"plain/a": "", "repo/.git/HEAD": "", "repo/sub/a": ""})

    def provide(folder):
        return persist.provide(tmp_path, persist.describe(str(folder), "rw", image, "host"), (), image)[0]

    outer = provide(work)
    assert persisted.of_folder(tmp_path, work) == [outer]
    assert persisted.of_folder(tmp_path, work / "plain") == persisted.of_folder(tmp_path, work / "repo") == []
    inner = provide(work / "repo")
    assert persisted.of_folder(tmp_path, work / "repo/sub") == [inner]
