"""What the tests of the release share with the script that makes their fixtures."""

import json
import os
import subprocess
import sys
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
# The fixtures were made in this folder, so it is the one that they name.
MADE_IN = "/tmp/jupyter-sandbox-release"
# The fixtures' logs are signed with this throwaway key. It is no secret and protects nothing.
THROWAWAY_SEED = bytes(range(32))

# The project of ``kept.json``, before any kernel changed it. Undo keeps only ranges of a file over 64 KiB.
DRAFTS = {"edited.txt": "first\n", "deleted.txt": "second\n", "large.txt": "." * (65 << 10)}

# The documented keys of a kernel's status and of a change to the project.
STATUS = (
    "id isolation profile project notebook boot gpus weaker state memory cpu processes disk memory_limit "
    "cpu_limit processes_limit disk_limit time_left task_left cell_left allow_hosts"
)
CHANGE = "path kind before after cells moved_from moved_to outside unrestorable"

PROGRAM = Path(sys.executable).with_name("jupyter-sandbox")
# This gives one command an /etc of its own, which holds only the administrator's file.
_WITH_ETC = 'mount -t tmpfs none /etc && mkdir /etc/jupyter && cp "$0" /etc/jupyter/sandbox.toml && exec "$@"'


def sandbox(*arguments, status=0, environ=None, administrator=None, **options):
    """Runs the installed ``jupyter-sandbox``, checks its exit status, and returns what it printed."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", _WITH_ETC, administrator]
    argv = [*(prefix if administrator else ()), PROGRAM, *arguments]
    result = subprocess.run(
        list(map(str, argv)), env=os.environ | (environ or {}), capture_output=True, text=True, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def listing(*arguments, **options):
    return parsed(sandbox(*arguments, "--json", **options))


def parsed(lines):
    return [json.loads(line) for line in lines.splitlines()]


def pinned(actual, expected):
    """``actual`` without the keys that ``expected`` lacks, at any depth, because a release may add keys."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: pinned(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(pinned, actual, expected))
    return actual


def missing(found, names):
    """Those of the space-separated ``names`` that are not in ``found``."""
    return [name for name in names.split() if name not in found]


def every_setting(root):
    """For each setting, a value with which a kernel starts: as it is written, and as it is reported.

    The sandbox is never asked to reach any of these hosts.
    """
    for name in ("analysis", "datasets"):
        (root / name).mkdir(exist_ok=True)
    secrets = {"API_KEY": {"env": "RELEASE_API_KEY", "hosts": ["api.example.org"]}}
    return {
        "profile": ("agent", "agent"),
        "isolation": ("gvisor", "gvisor"),
        "cell_timeout": ("2m", 120),
        "task_timeout": ("30m", 1800),
        "task_gap": ("45s", 45),
        "lifetime": ("2h", 7200),
        "memory": ("1GiB", 1 << 30),
        "cpus": ("2", 2),
        "processes": ("300", 300),
        "disk": ("3GiB", 3 << 30),
        "max_output": ("4MiB", 4 << 20),
        "allow_hosts": (["api.example.org", "db.example.org:5432"],) * 2,
        "deny_hosts": (["admin.example.org"],) * 2,
        "inspect_hosts": (["api.example.org"],) * 2,
        "secrets": (secrets, secrets),
        "project": (f"{root}/analysis",) * 2,
        "project_mode": ("rw", "rw"),
        "mounts": ([f"{root}/datasets"],) * 2,
        "env": (["MODE=test"], {"MODE": "test"}),
        "protect": (["*.lock"],) * 2,
        "hide": (["private/"],) * 2,
        "outputs": ("interactive", "interactive"),
        "image": ("host", "host"),
        "preload": ("off", []),
        "programs": (["sh"],) * 2,
        "gpus": ("0", 0),
        "pool_size": ("0", 0),
        "audit_retention": ("100d", 100 * 86400),
        "audit_max_size": ("256MiB", 256 << 20),
        "undo_max_size": ("512MiB", 512 << 20),
    }


def as_written(root):
    return {name: written for name, (written, _) in every_setting(root).items()}


def as_reported(root):
    return {name: reported for name, (_, reported) in every_setting(root).items()}


def as_logged(root):
    """The policy in a ``start`` record, which has the names of variables and not their values."""
    return as_reported(root) | {"env": ["MODE"]}


def as_options(root):
    """Every setting, as the options of ``install`` and ``mcp``."""
    secret = 'API_KEY = {env = "RELEASE_API_KEY", hosts = ["api.example.org"]}'
    return [
        f"--{name.replace('_', '-')}={each}"
        for name, value in (as_written(root) | {"secrets": secret}).items()
        for each in (value if isinstance(value, list) else [value])
    ]


def policies(folder, home):
    """What ``policy --json`` says, by setting, under each combination of the policy files in ``folder``."""
    (home / "analysis").mkdir(parents=True, exist_ok=True)
    (home / ".jupyter").mkdir(exist_ok=True)
    (home / ".jupyter/sandbox.toml").write_bytes((folder / "user.toml").read_bytes())

    def in_force(**options):
        rows = listing("policy", home / "analysis", environ={"HOME": str(home)}, **options)
        return {row["setting"]: row for row in json.loads(json.dumps(rows).replace(str(home), "~"))}

    found = {"user": in_force(), "administrator": in_force(administrator=folder / "administrator.toml")}
    (home / "analysis/jupyter-sandbox.toml").write_bytes((folder / "project.toml").read_bytes())
    return found | {"project": in_force()}
