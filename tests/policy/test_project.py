import os
import pwd
from pathlib import Path

import pytest

from kernel_provisioner.policy import PolicyError, Project, places, refusal


def test_the_nearest_marked_folder_is_the_project(machine):
    deep = machine.folder("repo/a/b")
    assert machine.project(deep) == Project(machine.repo, deep)
    (deep.parent / "jupyter-sandbox.toml").touch()
    assert machine.project(deep).root == deep.parent
    (deep / ".git").write_text("gitdir: elsewhere")
    assert machine.project(deep).root == deep


@pytest.mark.parametrize("marker", [".git", "jupyter-sandbox.toml", "../.git"])
def test_a_marker_in_or_above_home_claims_nothing(machine, marker):
    (machine.home / marker).touch()
    folder = machine.folder("loose/notes")
    assert machine.project(folder) == Project(folder, folder)


def test_a_notebook_in_home_gets_a_folder_of_its_own(machine):
    project = machine.project(machine.home)
    assert project.root == project.cwd == machine.home / "sandbox-files"
    assert project.root.is_dir()
    assert str(project.root) in project.note and "move the notebook into a folder" in project.note
    assert machine.project(machine.home) == project


def test_that_folder_cannot_be_a_link(machine):
    (machine.home / "sandbox-files").symlink_to("repo")
    with pytest.raises(PolicyError, match="is a link"):
        machine.project(machine.home)


def test_a_chosen_project_and_none(machine):
    other = machine.folder("other")
    assert machine.project(machine.repo, project="~/other") == Project(other, other)
    assert machine.project(Path("/"), project_mode="none").root is None


@pytest.mark.parametrize("setting", ["project", "mounts"])
@pytest.mark.parametrize(("path", "says"), [("~", "your home"), ("/etc", "system"), ("typo", "no such")])
def test_a_setting_cannot_share_what_is_refused(machine, setting, path, says):
    with pytest.raises(PolicyError, match=says):
        machine.project(machine.repo, **{setting: path})


def test_a_notebook_in_a_refused_folder_is_told_what_to_do(machine):
    with pytest.raises(PolicyError, match=r"dot-folder.*Move the notebook"):
        machine.project(machine.folder(".ssh"))


@pytest.mark.parametrize(
    "path", ["/", "/tmp", "/home", "/etc/ssl", "/usr/lib", "/var/lib/docker", "/var/tmp", "/proc/1", "/dev"]
)
def test_system_folders_are_refused(machine, path):
    assert machine.refusal(Path(path))


@pytest.mark.parametrize(
    "path", ["/tmp/x", "/var/tmp/x", "/srv/x", "/opt/x", "/data", "/mnt/c/x", "/usr/src/app"]
)
def test_peoples_folders_are_not(machine, path):
    assert machine.refusal(Path(path)) is None


@pytest.mark.parametrize("homes", ["/mnt/c/Users", "/mnt/d/USERS", "/Users"])
def test_the_homes_of_windows_and_of_a_mac_are_refused(machine, monkeypatch, homes):
    """WSL and Lima show them at these paths."""
    there = {homes, "/mnt/c/Users", f"{homes}/ada/.git", f"{homes}/ada/work"}
    monkeypatch.setattr(os.path, "isdir", lambda path: str(path) in there)
    monkeypatch.setattr(os.path, "lexists", os.path.isdir)
    for path in ("/mnt/c", homes, f"{homes}/ada", f"{homes}/ada/.ssh"):
        assert "home folder" in machine.refusal(Path(path))
    assert machine.refusal(Path("/mnt/e")) is None
    assert machine.project(Path(homes, "ada/work")).root == Path(homes, "ada/work")


def test_home_and_its_dot_folders_are_refused_through_any_link(machine):
    for index, target in enumerate([".", "..", ".aws", ".config/gcloud"]):
        link = machine.repo / f"link{index}"
        link.symlink_to(machine.folder(target))
        assert "home folder" in machine.refusal(link)
    assert machine.refusal(machine.folder("repo/.cache")) is None


def test_a_dot_folder_that_lives_elsewhere_is_refused_there(machine):
    keys = machine.folder("dotfiles/ssh")
    assert machine.refusal(keys) is None
    (machine.home / ".ssh").symlink_to(keys)
    assert ".ssh" in machine.refusal(keys) and ".ssh" in machine.refusal(keys.parent)


def test_the_passwd_home_counts_as_well_as_HOME(machine):
    assert "your home folder" in machine.refusal(Path(pwd.getpwuid(os.getuid()).pw_dir))


def test_another_users_home_is_refused(machine, monkeypatch):
    other = machine.folder("../other/.ssh").parent.resolve()
    monkeypatch.setattr(places, "passwd_home", lambda uid: other if uid == other.stat().st_uid else None)
    monkeypatch.setattr(os, "getuid", lambda: other.stat().st_uid + 1)
    assert "a user's home" in machine.refusal(other) and "dot-folder" in machine.refusal(other / ".ssh")
    assert machine.refusal(other / "shared") is None


@pytest.mark.parametrize(
    ("home", "path", "allowed"), [("/var/lib/jenkins", "/var/lib/jenkins/job", True), ("/", "/etc/x", False)]
)
def test_a_home_in_a_system_folder(machine, home, path, allowed):
    assert (refusal(Path(path), home=Path(home), state=machine.state, environ={}) is None) == allowed


@pytest.mark.parametrize("variable", [None, "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"])
def test_our_state_and_jupyters_are_refused_from_above_and_below(machine, variable):
    private = machine.repo / "a/b"
    if variable:
        machine.environ[variable] = str(private)
    else:
        machine.state = private
    for path in (machine.repo, private, private / "logs"):
        assert str(private) in machine.refusal(path)
    assert machine.refusal(machine.repo / "a/bc") is None
