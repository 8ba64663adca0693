"""Real sandboxes for every test, in a home and a state directory of the test run's own."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from kernel_provisioner.backends.firecracker import trial
from kernel_provisioner.control import sandboxes
from kernel_provisioner.images.checksums import Watched
from kernel_provisioner.runtimes.runsc import find_runsc
from kernel_provisioner.system.paths import remove_tree
from tests.kernels import ISOLATION, ROOT, Kernel, manager_for

# Where `make test` has `jupyter sandbox setup` put the runtimes.
RUNTIMES = Path(os.environ.get("SANDBOX_TEST_STATE", ROOT / "build/state"))
EMULATED = ISOLATION == "microvm" or "SANDBOX_TEST_EMULATED" in os.environ


@pytest.fixture(scope="session")
def sandbox_home():
    """Points HOME, Jupyter and the state directory at a temporary folder. Returns the state directory.

    The user's policy there names the backend under test, and leaves every other setting as it is shipped.
    """
    path = os.environ["PATH"] + ("" if ISOLATION != "gvisor" else f":{find_runsc(RUNTIMES).parent}")
    root = Path(tempfile.mkdtemp(prefix="jupyter-sandbox-tests-"))
    home, state = root / "home", root / "state"
    (home / ".jupyter").mkdir(parents=True)
    # An emulated machine needs minutes for each snapshot, and has no time to spare for a pool or a save.
    slow = 'cpus = 1\nmemory = "512MiB"\npool_size = 0\npreload = "off"\ncheckpoints = "manual"\n'
    emulated = slow * EMULATED
    (home / ".jupyter/sandbox.toml").write_text(f'isolation = "{ISOLATION}"\n{emulated}')
    state.mkdir(mode=0o700)
    if (RUNTIMES / "runtimes").is_dir():
        shutil.copytree(RUNTIMES / "runtimes", state / "runtimes", symlinks=True)
    if ISOLATION == "microvm":
        (state / "images/layers").mkdir(parents=True)
        for layer in RUNTIMES.glob("images/layers/*.squashfs"):  # Each takes minutes in an emulated machine.
            (state / "images/layers" / layer.name).symlink_to(layer)
            # The harness has checked the layer's files. The emulated machine sees them under other inodes.
            Watched().save(state / "images/layers" / f"{layer.stem}.checksums")
        with pytest.MonkeyPatch.context() as patch:  # So does the trial, which has a test of its own.
            patch.setattr(trial, "_boot", lambda *_: (None, True))
            assert trial.run_trial(state, again=True) is None
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("JUPYTER_", "XDG_", "IPYTHON"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("JUPYTER_SANDBOX_HOME", str(state))
        patch.setenv("PATH", path)
        yield state
        sandboxes.stop_all(state)
        logs = "".join(log.read_text() for log in state.glob("run/*/log"))
    remove_tree(root)
    assert not logs, f"a supervisor, warden or gate wrote to its log:\n{logs}"


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def start(sandbox_home, project):
    """``start(**settings)`` gives a running ``Kernel`` in ``project``, or in ``folder``, with ``environ``."""
    started = []

    def start(folder=project, environ={}, **settings):  # noqa: B006
        started.append(Kernel(manager_for(settings), folder, env={**os.environ, **environ}))
        return started[-1]

    yield start
    for kernel in started:
        kernel.stop()


# A start takes long under emulation, so there all modules share one.
@pytest.fixture(scope="session" if EMULATED else "module")
def kernel(sandbox_home, tmp_path_factory):
    """One kernel with default settings for all of a module's tests. Its folder is ``kernel.project``."""
    kernel = Kernel(manager_for({}), tmp_path_factory.mktemp("project"))
    yield kernel
    kernel.stop()
