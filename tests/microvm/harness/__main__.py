import compileall
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from kernel_provisioner.backends.firecracker import run_trial
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.images import disk, host
from kernel_provisioner.images.disk.tree import Tree
from kernel_provisioner.runtimes.runsc import find_runsc
from kernel_provisioner.system.locks import locked
from kernel_provisioner.system.paths import remove_tree
from tests.microvm import example_image

from . import emulator, supplies, systemd_machine

_TRIAL_PATIENCE = 10  # Seconds. KVM that is slower than this is no better than the emulator.
_SOURCES = ("kernel_provisioner", "tests")
_MANY_SMALL_FILES = ("/usr/share/zoneinfo",)
# No test needs these, and each file costs the emulated machine a millisecond when it plans a disk.
_LEFT_OUT = (
    *("lib/*/test", "lib/*/idlelib", "lib/*/lib2to3", "share/jupyter/lab*"),
    *(f"lib/*/site-packages/{name}" for name in ("jedi/third_party", "numpy/*/tests", "pandas/tests")),
    *(f"lib/*/site-packages/{name}" for name in ("babel", "jupyterlab", "kubernetes*", "mypy", "mypyc")),
    *(f"lib/*/site-packages/{name}" for name in ("notebook", "playwright", "plotly", "bokeh")),
)
_INSIDE = {
    "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "NO_COLOR": "1",
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_timeout",
}


def _prepare_emulator(state, purpose="harness", more=()):
    """Walking and copying an environment take many minutes over 9P, so its layers are built out here.

    That machine reads the environment and our sources from layers too. Returns them, and those folders.
    The paths in ``more`` join the sources.
    """
    image = host.load(sys.executable, os.path.expanduser("~"), state)
    prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
    left_out = [str(path) for prefix in prefixes for pattern in _LEFT_OUT for path in prefix.glob(pattern)]
    image = replace(image, unused=(*image.unused, *left_out))
    folders = [path for path in (*image.environment, *_MANY_SMALL_FILES) if os.path.isdir(path)]
    beneath = tuple(f"{folder}/" for folder in folders)

    def as_seen_inside(path, entry):  # A layer keeps whole seconds.
        return entry._replace(mtime_ns=entry.mtime_ns // 10**9 * 10**9) if path.startswith(beneath) else entry

    trees = [
        Tree.of((path, as_seen_inside(path, e)) for path, e in tree.items()) for tree in disk.plan(image, ())
    ]
    sources = Tree()
    for name in _SOURCES:
        compileall.compile_dir(name, quiet=1)
        sources.mirror(os.path.realpath(name))
    for path in more:
        sources.mirror(os.path.realpath(path))
    holder = state / "snapshots" / purpose / "layers"
    remove_tree(holder)
    holder.mkdir(parents=True)
    disk.build_layers([*trees[:-1], sources], state, holder)
    disk.remove_unused(state)
    return disk.held_by(holder), [*folders, *map(os.path.realpath, _SOURCES)]


def _emulate(commands, variables, state):
    """Each command gets a machine and a core. The output of all but the first is shown at the end."""
    prepared = _prepare_emulator(state)

    def run(number):
        disk = state / f"disk{number or ''}"
        if not number:
            return emulator.run(commands[0], variables, disk, *prepared), b""
        with tempfile.TemporaryFile() as output:
            status = emulator.run(commands[number], variables, disk, *prepared, number, output)
            output.seek(0)
            return status, output.read()

    with ThreadPoolExecutor(len(commands)) as pool:
        statuses, outputs = zip(*pool.map(run, range(len(commands))), strict=True)
    sys.stdout.buffer.write(b"".join(outputs))
    return max(statuses)


def _under_systemd(command):
    supplies.fetch(server=True)
    state, runsc = supplies.checkout_folder(), find_runsc(Path("build/state"))
    more = ["deploy", "guest", "snapshots", "pyproject.toml", runsc, runsc.with_name("gvisor-bin")]
    with locked(state / "lock"):
        layers, _ = _prepare_emulator(state, "systemd", more)
        return systemd_machine.run(command, _INSIDE | {"SANDBOX_TEST_RUNSC": runsc}, layers)


def main(words):
    """A word "+" separates commands."""
    if words[0] == "--systemd":
        return _under_systemd(words[1:])
    commands = [list(group) for is_plus, group in groupby(words, "+".__eq__) if not is_plus]
    supplies.fetch()
    state = supplies.checkout_folder()
    with locked(state / "lock"):
        supplies.install(state)
        example_image.prepare(state)
        variables = {"SANDBOX_TEST_ISOLATION": "microvm", "SANDBOX_TEST_STATE": str(state)}
        if not run_trial(state, patience=_TRIAL_PATIENCE):
            return max(abs(subprocess.call(each, env=os.environ | variables)) for each in commands)
        print("This machine cannot run a microVM, so the tests run in an emulated one.", flush=True)
        with suppress(SandboxError):  # One slow test needs gVisor too.
            (state / "runtimes/runsc").unlink(missing_ok=True)
            (state / "runtimes/runsc").symlink_to(find_runsc(Path("build/state")))
        variables |= _INSIDE | {
            "SANDBOX_TEST_PATIENCE": "300",
            "HOME": os.path.expanduser("~"),
            "XDG_CACHE_HOME": str(supplies.CACHE.parent.parent),
            "TZ": "UTC",  # As one test has it, which would otherwise need a snapshot of its own.
        }
        return _emulate(commands, variables, state)


sys.exit(main(sys.argv[1:]))
