"""Protected and hidden names, through a real mount."""

import os
import stat

import pytest

from kernel_provisioner.gates.files.guards.patterns import HIDDEN, PROTECTED
from tests.kernels import ROOT

from .gate import plant, refused, snapshot


@pytest.mark.parametrize(
    "path, rule",
    [
        (".vscode/tasks.json", ".vscode"),
        ("deep/er/.envrc", ".envrc"),
        ("sub/jupyter-sandbox.toml", "jupyter-sandbox.toml"),
        (".git/hooks/pre-commit", ".git/hooks"),
        ("sub/.git/config", ".git/config"),
        (".git/modules/library/config", ".git/config"),
        ("analysis.ipynb", "*.ipynb"),
        ("line\nbreak/.mcp.json", ".mcp.json"),
    ],
)
def test_a_protected_file_can_be_read_and_not_changed(new_gate, project, path, rule):
    plant(project, {path: "mine", "other": "theirs"})
    before, gate = snapshot(project), new_gate().mount().claim(protect=["*.ipynb"])
    file, other = gate.inside / path, gate.inside / "other"
    assert file.read_text() == "mine"
    refused(open, file, "a")
    refused(os.truncate, file, 0)
    refused(os.chmod, file, 0o777)
    refused(os.utime, file)
    refused(os.unlink, file)
    refused(os.rename, file, gate.inside / "moved")
    refused(os.rename, other, file)
    refused(os.link, file, gate.inside / "alias")
    refused(os.symlink, path, gate.inside / "alias")
    if "/" in path:
        refused(os.rename, gate.inside / path.split("/")[0], gate.inside / "moved")
    assert snapshot(project) == before
    assert gate.records(op="write", path=path, verdict="denied", rule=rule)
    assert not gate.records(verdict="allowed")
    assert repr(path) in gate.notes()[0] and repr(rule) in gate.notes()[0]


@pytest.mark.parametrize("name", [".claude", ".ENVRC", ".v\u017fcode", ".id\u200cea", ".bashrc.", ".env"])
def test_a_name_is_protected_before_it_exists_however_it_is_spelled(gate, project, name):
    plant(project, {"file": "", "folder/file": ""})
    before = snapshot(project)
    refused(open, gate.inside / name, "w")
    refused(os.mkdir, gate.inside / name)
    refused(os.symlink, "file", gate.inside / name)
    refused(os.link, gate.inside / "file", gate.inside / name)
    refused(os.rename, gate.inside / "file", gate.inside / name)
    refused(os.rename, gate.inside / "folder", gate.inside / name)
    assert snapshot(project) == before


def test_a_pattern_cannot_be_dodged_by_bringing_its_parent(new_gate, project):
    gate = new_gate().mount().claim(protect=["/data/raw"], hide=["/private/*.txt"])
    plant(gate.inside, {"staged/raw/x": "", "staged/a.txt": "", "harmless/x": ""})
    for name in ("data", "private"):
        refused(os.rename, gate.inside / "staged", gate.inside / name)
        refused(os.symlink, "staged", gate.inside / name)
    (gate.inside / "harmless").rename(gate.inside / "data")
    assert sorted(os.listdir(project)) == ["data", "staged"]


def test_hidden_files_are_invisible_and_looking_for_one_is_noted(new_gate, project, tmp_path):
    files = {".env": "k", "keys/id_ed25519": "k", "a.secret": "k", ".env.example": "", "seen": ""}
    plant(project, files)
    plant(tmp_path / "data", files)
    gate = new_gate().mount().claim(mounts=[tmp_path / "data"], hide=["*.secret"])
    for folder in (gate.inside, gate.root / "mount0"):
        assert sorted(os.listdir(folder)) == [".env.example", "keys", "seen"]
        assert os.listdir(folder / "keys") == []
    assert not (gate.inside / "keys/.env").exists()
    assert gate.notes() == []
    for folder in (gate.inside, gate.root / "mount0"):
        assert not any((folder / name).exists() for name in (".env", "a.secret") * 2)
    assert len(gate.notes()) == len(gate.records(op="lookup", verdict="denied")) == 4
    assert gate.notes()[0].startswith("'.env' is hidden from the sandbox (rule '.env').")
    assert '`hide = ["*.secret", "!/.env"]` in ~/.jupyter/sandbox.toml' in gate.notes()[0]
    assert "remove that entry from `hide`" in gate.notes()[1]
    refused(open, gate.inside / ".env", "w")
    refused(os.rename, gate.inside / "seen", gate.inside / ".env")
    refused(os.rename, gate.inside / "keys", gate.inside / "moved")
    assert (project / ".env").read_text() == "k"


def test_a_mount_above_the_project_shows_nothing_that_is_hidden_in_it_nor_our_state(
    new_gate, project, tmp_path
):
    plant(project, {"private": "k", "public": ""})
    gate = new_gate().mount().claim(mounts=[tmp_path], hide=["/private"])
    assert os.listdir(gate.root / "mount0/project") == ["public"]
    assert not (gate.root / "mount0/state").exists()


def test_the_user_can_lift_an_entry(new_gate, project):
    plant(project, {".env": "k", ".vscode/settings.json": "", "a.ipynb": "", ".git/hooks/x": ""})
    gate = (
        new_gate()
        .mount()
        .claim(hide=["!.env"], protect=["!.vscode/settings.json", "!*.ipynb", "!.git/hooks"])
    )
    assert (gate.inside / ".env").read_text() == "k"
    for path in (".vscode/settings.json", "a.ipynb", ".git/hooks/x"):
        (gate.inside / path).write_text("changed")
    refused(open, gate.inside / ".vscode/tasks.json", "w")


def test_environments_are_protected_whatever_they_are_called(new_gate, project):
    plant(project, {"tools/py/lib/a.py": "", "other/pyvenv.cfg": "", "conda/conda-meta/history": ""})
    gate = new_gate().mount().claim(environments=[project / "tools/py", "/usr"])
    for path in ("tools/py/lib/a.pth", "other/a.pth", "conda/a.pth"):
        refused(open, gate.inside / path, "w")
    refused(os.rename, gate.inside / "tools", gate.inside / "moved")
    (gate.inside / "tools/script.py").touch()


@pytest.mark.parametrize(
    "files, protected, writable",
    [
        (["pyvenv.cfg", "bin/activate", "scripts/a.py"], ["bin/activate"], ["scripts/a.py"]),
        (["pyvenv.cfg", "Scripts/python.exe", "Lib/a.py"], ["Scripts/activate.bat", "Lib/a.pth"], []),
        (["conda-meta/history", "condabin/conda"], ["conda-meta/state", "condabin/conda"], []),
    ],
    ids=["venv", "venv of Windows", "conda"],
)
def test_a_project_that_is_itself_an_environment(new_gate, project, files, protected, writable):
    plant(project, dict.fromkeys(files, ""))
    gate = new_gate().mount().claim()
    for path in protected:
        refused(open, gate.inside / path, "w")
    refused(os.unlink, gate.inside / files[0])  # The next kernel would not find the environment.
    for path in ("analysis.py", *writable):
        (gate.inside / path).write_text("changed")


def test_a_new_environment_works_and_stays_the_sandboxs_after_a_restart(new_gate):
    gate = new_gate().mount().claim()
    gate.shell("/usr/bin/python3 -m venv --without-pip env; env/bin/python -c 'import os'")
    assert gate.notes() == []
    gate.ask("close")
    new_gate().mount().claim().shell("touch env/lib/more; mv env moved; rm -r moved")


def test_an_open_file_that_the_host_moves_to_a_protected_name_cannot_be_written(gate, project):
    with (gate.inside / "draft").open("wb", buffering=0) as held:
        (project / "draft").rename(project / ".envrc")
        with pytest.raises(OSError):
            held.write(b"x")
    assert (project / ".envrc").read_text() == ""


def test_hard_links_that_are_already_there(new_gate, project, tmp_path):
    plant(tmp_path, {"outside": "", "project/.envrc": "", "project/.env": "k", "project/plain": ""})
    for old, new in (("../outside", "a"), (".envrc", "b"), (".env", "c"), ("plain", "twin")):
        os.link(project / old, project / new)
    gate = new_gate().mount().claim()
    for name in "abc":
        refused(open, gate.inside / name, "a")
        refused(os.chmod, gate.inside / name, 0o777)
    with pytest.raises(FileNotFoundError):
        (gate.inside / "c").read_text()
    (gate.inside / "twin").write_text("both")
    (gate.inside / "a").unlink()
    assert (project / "plain").read_text() == "both"


def test_no_setuid_bits_or_special_files(gate, project):
    plant(project, {"program": ""})
    refused(os.chmod, gate.inside / "program", 0o4755)
    refused(os.chmod, gate.inside / "program", 0o2755)
    refused(os.open, gate.inside / "new", os.O_CREAT, 0o4755)
    refused(os.mkfifo, gate.inside / "new")
    refused(os.mknod, gate.tmp / "new", stat.S_IFCHR, os.makedev(1, 3))
    assert os.listdir(project) == ["program"] and os.listdir(gate.scratch) == []


def test_feigning_an_environment_uncovers_no_secret_and_no_link(new_gate, project):
    plant(project, {"keys/id_rsa": "k", "keys/conda-meta/history": ""})
    (project / "keys/link").symlink_to("../step/../x")
    gate = new_gate().mount().claim()
    refused(os.symlink, ".", gate.inside / "step")
    assert not (gate.inside / "keys/id_rsa").exists()


def test_the_hosts_environment_is_in_sight_even_if_it_is_called_env(new_gate, project):
    plant(project, {".env/lib/site.py": "x", "sub/.env": "k"})
    gate = new_gate().mount().claim(environments=[project / ".env"])
    assert (gate.inside / ".env/lib/site.py").read_text() == "x" and not (gate.inside / "sub/.env").exists()
    refused(open, gate.inside / ".env/lib/site.py", "w")


def test_the_manual_lists_every_built_in_pattern():
    manual = (ROOT / "docs/project.md").read_text()
    assert [each for each in PROTECTED + HIDDEN if f"`{each.lstrip('!')}`" not in manual] == []


def test_a_folder_with_a_lifted_name_lifts_no_rule_for_what_it_holds(new_gate, project):
    gate = new_gate().mount().claim(protect=["!*.ipynb", "!/vendor/**"])
    gate.shell("git init -q x.ipynb; git init -q vendor/lib; touch vendor/lib/.envrc vendor/lib/.git/hooks/x")
    for path in (".envrc", "jupyter-sandbox.toml", ".git/hooks/post-commit"):
        refused(open, gate.inside / "x.ipynb" / path, "w")
    assert gate.shell("git -C x.ipynb config core.fsmonitor program", check=False).returncode
    assert gate.shell("git init --bare y.ipynb/store", check=False).returncode
    refused(os.symlink, "..", gate.inside / "x.ipynb/.git/modules")
    refused(os.symlink, "..", gate.inside / "x.ipynb/.git/z.ipynb")


def test_a_folder_can_be_moved_and_removed_after_jupyter_has_shown_a_file_in_it(new_gate, project):
    plant(project, {"out/a.csv": "", "out/.ipynb_checkpoints/a-checkpoint.csv": ""})
    plant(project, {".ipynb_checkpoints/a-checkpoint.ipynb": ""})
    gate = new_gate().mount().claim()
    for name in ("a-checkpoint.csv", "new-checkpoint.toml"):
        refused(open, gate.inside / "out/.ipynb_checkpoints" / name, "w")
    refused(os.unlink, gate.inside / ".ipynb_checkpoints/a-checkpoint.ipynb")
    plant(gate.inside, {"staged/x": ""})
    refused(os.rename, gate.inside / "staged", gate.inside / "out/.ipynb_checkpoints/staged")
    gate.shell("mv out old; rm -r old staged")
    assert os.listdir(project) == [".ipynb_checkpoints"]


def test_no_folder_can_be_closed_to_the_next_kernels_survey(gate, project):
    plant(project, {"tools/env/pyvenv.cfg": ""})
    for mode in (0, 0o300, 0o600):
        refused(os.chmod, gate.inside / "tools", mode)
        refused(os.chmod, gate.inside, mode)
        refused(os.mkdir, gate.inside / "new", mode)
    (gate.inside / "tools").chmod(0o500)
    (gate.tmp / "new").mkdir(0)
