"""Mounts: which get a share, where they appear, and that a writable one is treated as the project is."""

import os
from pathlib import Path

import pytest

from kernel_provisioner import Sandbox, SandboxError
from kernel_provisioner.notebook_marks import Marks
from kernel_provisioner.policy.mounts import Mount
from kernel_provisioner.warden.mounts import aliases, served
from tests.gates.files.gate import plant


@pytest.mark.parametrize(
    ("entries", "mode", "expected"),
    [
        (["/d", "/d/sub"], "rw", {"/d": ()}),
        (["/d", "/d/out:rw"], "rw", {"/d": (), "/d/out:rw": ()}),
        (["/d:rw", "/d/raw", "/d/more:rw"], "rw", {"/d:rw": ("raw",)}),
        (["/d:rw", "/d"], "rw", {"/d": ()}),
        (["/w:rw"], "rw", {"/w": ()}),
        (["/w/p/out:rw", "/w/p/in"], "rw", {}),
        (["/w/p/out:rw", "/w/p/out/raw", "/w/p/in"], "ro", {"/w/p/out:rw": ("raw",)}),
        (["/w/p:rw"], "ro", {}),
    ],
)
def test_mounts_that_overlap(entries, mode, expected):
    found = served(list(map(Mount.read, entries)), [], "/w/p", mode, [])
    assert {str(mount): inner for mount, inner in found.items()} == expected


def test_where_else_a_mount_appears():
    mounts = ["/home/ada/d", "/big/sets", "/big/other"]
    spellings = {"/home/ada/sets": "/big/sets", "/home/ada/d/link": "/big/other", "/usr/x": "/big/sets"}
    found = aliases(mounts, spellings, [*mounts, "/home/ada/d/p"], Path("/home/ada"), ["/usr"])
    assert {place: path for path, place in found} == {
        "/home/ada/sets": "/big/sets",
        "/home/sandbox/sets": "/big/sets",
        "/home/sandbox/d": "/home/ada/d",
        "/home/sandbox/d/p": "/home/ada/d/p",
    }


def test_a_writable_mount_has_the_projects_rules_log_and_undo(sandbox_home, project, tmp_path, monkeypatch):
    out = tmp_path / "out"
    plant(out, {"a.txt": "0", ".env": "KEY=1", "raw/x": "", "policy.toml": 'isolation = "gvisor"'})
    plant(project, {"p.txt": "0"})
    monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(out / "policy.toml"))

    def contents():
        return (project / "p.txt").read_text() + (out / "a.txt").read_text()

    mounts = [f"{out}:rw", out / "raw"]
    with Sandbox(project=project, mounts=mounts, disk="4MiB", protect=["!/raw/y"]) as box:
        box.run(f"import os; from pathlib import Path; out = Path({str(out)!r})")
        for code in (
            "(out / '.envrc').touch()",
            "(out / 'policy.toml').write_text('')",
            "(out / 'raw/y').touch()",
            "(out / 'raw').rename(out / 'other')",
            "(out / 'link').symlink_to('/etc')",
        ):
            assert box.run(code).error.name == "PermissionError", code
        assert box.run("(out / '.env').read_text()").error.name == "FileNotFoundError"
        assert "out of disk" in box.run("(out / 'big').write_bytes(bytes(5 << 20))").stderr
        box.run("(out / 'big').unlink(); (out / 'n.ipynb').write_text('{}')")
        assert Marks(sandbox_home).written(str(out / "n.ipynb"))

        both = box.run("Path('p.txt').write_text('1'); (out / 'a.txt').write_text('1')")
        in_mount = box.run("(out / 'a.txt').write_text('2')")
        in_project = box.run("Path('p.txt').write_text('2')")
        assert {(each["area"], each["path"]) for each in in_mount.events if each["type"] == "file"} == {
            ("mount", f"{out}/a.txt")
        }
        assert [each.path for each in box.diff(both.cell)] == ["p.txt", f"{out}/a.txt"]
        seen = []
        for step in (in_project.cell, in_mount.cell, both.cell, None, None, None):
            box.undo(step) if step else box.redo()
            seen.append(contents())
        assert seen == ["12", "11", "00", "11", "12", "22"]
        (out / "a.txt").write_text("mine")
        with pytest.raises(SandboxError, match=f"{out}/a.txt"):
            box.undo(both.cell)
        assert contents() == "2mine"


def test_one_undo_limit_covers_the_project_and_its_mounts(sandbox_home, project, tmp_path):
    for folder in (project, out := tmp_path / "out"):
        plant(folder, {"file": "x" * 600_000})
    with Sandbox(project=project, mounts=f"{out}:rw", undo_max_size="1MiB") as box:
        assert box.run("import os; os.remove('file')").error is None
        refused = box.run(f"os.remove('{out}/file')")
        assert '`undo_max_size = "2MiB"`' in refused.stderr and (out / "file").exists()


def test_a_writable_folder_in_a_read_only_project_keeps_that_projects_rules(start, project):
    plant(project, {"out/raw/x": "", "out/answers": "", ".git/config": ""})
    kernel = start(project_mode="ro", mounts=["out:rw", ".git:rw"], protect="/out/raw", hide="/out/answers")
    assert kernel.raises("open('out/new', 'w').close()") is None and (project / "out/new").exists()
    for path in ("new", "out/raw/x", ".git/config"):
        assert kernel.raises(f"open({path!r}, 'w')") == "PermissionError"
    assert kernel.raises("open('out/answers')") == "FileNotFoundError"


def test_notes_give_the_line_that_mounts_a_folder(start, project, tmp_path):
    plant(tmp_path, {"big/a.csv": "1", "read/a": ""})
    (project / "data").symlink_to(tmp_path / "big")
    (project / "keys").symlink_to(Path(os.environ["HOME"], ".jupyter"))
    kernel = start(mounts=[f"{tmp_path}/read"])
    assert f'`mounts = ["{tmp_path}/read", "{tmp_path}/big"]`' in kernel.run("open('data/a.csv')").stderr
    assert f'`mounts = ["{tmp_path}/read:rw"]`' in kernel.run(f"open('{tmp_path}/read/b', 'w')").stderr
    assert "[sandbox]" not in kernel.run("open('keys/sandbox.toml')").stderr


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("~/.cache", "caches of all your programs"),
        ("~/.cache/tool:rw", "cannot have :rw"),
        ("~/.cache/keys", "dot-folder"),
        ("~/.config/tool", "dot-folder"),
        ("~/missing:rw", "no such folder. Make it"),
    ],
)
def test_a_folder_that_cannot_be_mounted_stops_the_launch(start, tmp_path, entry, cause):
    plant(home := tmp_path / "home", {".cache/tool/a": "", ".config/tool/a": "", ".ssh/a": ""})
    (home / ".cache/keys").symlink_to("../.ssh")
    plant(home, {".jupyter/sandbox.toml": f'mounts = ["{entry}"]'})
    with pytest.raises(SandboxError, match=f"{home}/.jupyter/sandbox.toml: mounts: .*{cause}"):
        start(environ={"HOME": str(home)})


@pytest.mark.slow
def test_hugging_faces_client_finds_a_cached_file_and_no_token(start, tmp_path):
    cache, commit = tmp_path / "home/.cache/huggingface", "a" * 40
    model = cache / "hub/models--acme--tiny"
    plant(model, {"refs/main": commit, "blobs/b1": "w" * 5000, f"snapshots/{commit}/tokenizer.json": "{}"})
    (model / f"snapshots/{commit}/weights").symlink_to("../../blobs/b1")
    plant(cache, {"token": "hf_secret", "stored_tokens": "hf_secret"})
    kernel = start(
        environ={"HOME": str(tmp_path / "home")}, mounts="~/.cache/huggingface", isolation="gvisor"
    )
    result = kernel.run(
        "import os, huggingface_hub as hub\n"
        "size = os.path.getsize(hub.hf_hub_download('acme/tiny', 'weights'))\n"
        "size, sorted(os.listdir(hub.snapshot_download('acme/tiny'))), hub.get_token()"
    )
    assert result.text == "(5000, ['tokenizer.json', 'weights'], None)" and kernel.records("net") == []
    assert kernel.value(f"os.listdir({str(cache)!r})") == ["hub"]


def test_a_cache_and_a_protected_links_target_keep_their_rules_in_another_mount(start, project, tmp_path):
    home, big = tmp_path / "home", tmp_path / "big disk"
    plant(big, {"tool/token": "secret", "tool/refs/main": "1", "check.sh": "", "keys": "", "hooks/a": ""})
    plant(big, {"own/notes": ""})
    plant(project, {".git/config": f'[core]\nhooksPath = "{big}/hooks"\n', ".git/HEAD": "", "setup.sh": ""})
    (home / ".cache").mkdir(parents=True)
    (home / ".cache/tool").symlink_to(big / "tool")
    (project / ".envrc").symlink_to(big / "check.sh")
    (project / ".env").symlink_to("../" * 20 + str(big / "keys"))
    (project / "notes").symlink_to(big / "own/notes")
    (big / "own/.envrc").symlink_to(project / "setup.sh")
    kernel = start(environ={"HOME": str(home)}, mounts=[f"{big}:rw", "~/.cache/tool"])
    for path in (big / "check.sh", big / "hooks/pre-commit", big / "tool/new", project / "setup.sh"):
        assert kernel.raises(f"open('{path}', 'w')") == "PermissionError", path
    for path in (big / "keys", big / "tool/token", "/home/sandbox/.cache/tool/token"):
        assert kernel.raises(f"open('{path}')") == "FileNotFoundError", path
    for path in ("notes", "/home/sandbox/.cache/tool/lock"):
        assert kernel.raises(f"open('{path}', 'w').close()") is None, path
    (big / "tool/refs/main").write_text("2")
    kernel.restart()
    assert kernel.value("open('/home/sandbox/.cache/tool/refs/main').read()") == "2"
