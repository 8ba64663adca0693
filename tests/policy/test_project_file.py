"""A project's file comes with an untrusted clone."""

import os
from itertools import product
from pathlib import Path

import pathspec
import pytest

from kernel_provisioner.policy import SETTINGS, PolicyError, patterns

USER = """
cpus = 2
isolation = "gvisor"
outputs = "interactive"
allow_hosts = ["*.example.org", "203.0.113.0/24:5432"]
hide = ["!.env"]
"""


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ('cell_timeout = "1m"', 60),
        ('cell_timeout = "1h"', 3600),
        ("cpus = 0.5", 0.5),
        ('task_gap = "5m"', 300),
        ('isolation = "microvm"', "microvm"),
        ('project_mode = "ro"', "ro"),
        ('outputs = "safe"', "safe"),
        ('allow_hosts = ["a.example.org", "203.0.113.7:5432"]', ("a.example.org", "203.0.113.7:5432")),
        ("allow_hosts = []", ()),
        ('deny_hosts = "a.example.org"', ("a.example.org",)),
        ('hide = ".env"', ("!.env", ".env")),
        ("hide = []", ("!.env",)),
    ],
)
def test_it_may_tighten(machine, line, value):
    assert getattr(machine.resolve(user=USER, project=line).policy, line.split()[0]) == value


LOOSER = [
    'profile = "notebook"',
    'isolation = "gvisor"',
    'isolation = "auto"',
    'cell_timeout = "off"',
    "cell_timeout = 31",
    'task_timeout = "1h"',
    "task_gap = 1",
    "lifetime = false",
    'memory = "3G"',
    'cpus = "all"',
    "processes = 257",
    'disk = "3G"',
    'max_output = "1G"',
    'allow_hosts = "b.org"',
    'allow_hosts = "a.org:22"',
    'allow_hosts = "*.a.org"',
    'allow_hosts = "@pip"',
    'inspect_hosts = "a.org"',
    'secrets = {KEY = {file = "~/.ssh/id_rsa", hosts = "a.org"}}',
    'project = ".."',
    'project_mode = "rw"',
    'mounts = "../other"',
    'env = "TOKEN"',
    'protect = "!.git/hooks"',
    'hide = " !.env"',
    'outputs = "interactive"',
    'outputs = "unfiltered"',
    'unlisted_hosts = "ask"',
    "ports = [8000]",
    'ports = "any"',
    "persist = true",
    'image = "host"',
    'preload = "evil"',
    'programs = "ssh"',
    "gpus = 0",
    'unlisted_gpu_driver = "allow"',
    "pool_size = 0",
    "audit_retention = 1",
    "audit_max_size = 1",
    "undo_max_size = 1",
    'checkpoints = "auto"',
    'checkpoint_max_size = "5G"',
]


@pytest.mark.parametrize("line", LOOSER)
def test_anything_else_is_refused(machine, line):
    user = 'profile = "hostile"\nallow_hosts = "a.org"\nproject_mode = "ro"'
    with pytest.raises(PolicyError, match=f"{machine.project_file}: .*may only tighten"):
        machine.resolve(user=user, project=line)


def test_each_setting_has_been_thought_about():
    assert {line.split()[0] for line in LOOSER} == SETTINGS.keys() - {"deny_hosts"}  # It can only add.


def test_asking_for_gvisor_does_not_give_up_a_microvm(machine):
    assert machine.resolve(project='isolation = "gvisor"').policy.isolation == "auto"


def test_an_inner_file_cannot_undo_an_outer_one(machine):
    inner = machine.folder("repo/inner")
    (inner / "jupyter-sandbox.toml").write_text("cpus = 1")
    policy = machine.resolve(inner, project="cell_timeout = 5").policy
    assert (policy.cpus, policy.cell_timeout) == (1, 5)
    with pytest.raises(PolicyError, match="inner"):
        machine.resolve(inner, project="cpus = 0.5")


def test_a_chosen_projects_file_counts_too(machine):
    resolved = machine.resolve(machine.home, project="cpus = 1", kernelspec={"project": "repo"})
    assert resolved.policy.cpus == 1


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: path.symlink_to("../.jupyter/sandbox.toml"), "symbolic link"),
        (os.mkfifo, "not a regular file"),
        (Path.mkdir, "not a regular file"),
        (lambda path: (path.touch(), os.truncate(path, 1 << 33)), "too large"),
        (lambda path: path.write_text("hide = " + "[" * 30_000), "not valid TOML"),
        (lambda path: path.write_text("cpus = " + "9" * 30_000), "not valid TOML"),
        (lambda path: path.write_text("cpus = 0x" + "f" * 30_000), "out of range"),
        (lambda path: path.write_text("cpus" + ".a" * 1500 + " = 1"), "not understood"),
    ],
)
def test_an_odd_file_is_refused_at_once(machine, make, says):
    make(machine.project_file)
    with pytest.raises(PolicyError, match=says):
        machine.resolve(user="cpus = 1")


@pytest.mark.parametrize("layer", ["project", "user"])
def test_a_new_repository_in_a_subfolder_uncovers_nothing(machine, layer):
    """The sandbox can run `git init`, which moves the next kernel's root."""
    inner = machine.folder("repo/notebooks/.git").parent
    hide = machine.resolve(inner, **{layer: 'hide = "Notebooks/answers.csv"'}).policy.hide
    assert pathspec.GitIgnoreSpec.from_lines(hide).match_file("answers.csv")


def test_rebasing_keeps_what_a_pattern_matches():
    bodies = ["/".join(parts) for n in (1, 2, 3) for parts in product(["a", "[b]", "*", "**"], repeat=n)]
    paths = ["/".join(parts) for n in (1, 2, 3) for parts in product("ab", repeat=n)]
    for body, start, end in product(bodies, ["", "/"], ["", "/"]):
        if body.endswith("**/") or (end and body.endswith("*")):  # pathspec and git differ on these.
            continue
        pattern = start + body + end
        outer = pathspec.GitIgnoreSpec.from_lines([pattern])
        for root in ("a", "b/a"):
            inner = pathspec.GitIgnoreSpec.from_lines(patterns.rebase(pattern, Path("/p"), Path("/p", root)))
            for path in paths:
                assert _covered(inner, path) == _covered(outer, f"{root}/{path}"), (pattern, root, path)


def _covered(spec, path):
    parts = path.split("/")
    return spec.match_file(path) or any(
        spec.match_file("/".join(parts[:n]) + "/") for n in range(1, len(parts))
    )


def test_a_file_below_the_root_names_paths_from_its_own_folder(machine):
    inner = machine.folder("repo/inner")
    (inner / "jupyter-sandbox.toml").write_text('hide = ["/a", "*.b"]')
    assert machine.resolve(inner, kernelspec={"project": ".."}).policy.hide == ("/inner/a", "*.b")
