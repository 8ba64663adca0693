"""A real `jupyter sandbox serve`, and users for it: bare uids, with temporary homes."""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from kernel_provisioner.state import remove_tree
from tests.conftest import RUNTIMES
from tests.kernels import PATIENCE, ROOT, eventually

SERVICE_UID = 61500
SYSTEM_PYTHON = "/usr/bin/python3"  # Unlike one in root's home, every user can run it.


def _open_folder(prefix):
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    folder.chmod(0o755)
    return folder


@cache
def shared_python():
    """An interpreter that has this package and that every user can run: ours, if it is one."""
    trial = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups", "env", sys.executable]
    if (
        subprocess.run(
            [*trial, "-c", "import kernel_provisioner.link"], cwd="/", capture_output=True
        ).returncode
        == 0
    ):
        return sys.executable
    folder = _open_folder("jupyter-sandbox-env-")
    atexit.register(remove_tree, folder)
    uv, python = Path(sys.executable).with_name("uv"), folder / "bin/python"
    subprocess.run([uv, "venv", "--quiet", "--python", SYSTEM_PYTHON, folder], check=True)
    options = [
        "--quiet",
        "--link-mode=copy",
        "--compile-bytecode",
        "--constraints",
        ROOT / "requirements-dev.txt",
    ]
    environ = os.environ | {"JUPYTER_SANDBOX_PANEL": "skip"}
    wanted = ["--reinstall-package", "jupyter-sandbox", ROOT, "jupyter-server"]
    subprocess.run([uv, "pip", "install", "--python", python, *options, *wanted], env=environ, check=True)
    return str(python)


class User:
    def __init__(self, service, uid, groups=()):
        self.uid, self.groups, self.python = uid, list(groups), service.python
        self.home = service.root / "homes" / str(uid)
        self.project = self.home / "work"
        self.state = service.state / "users" / str(uid)
        self.project.mkdir(parents=True, exist_ok=True)
        for folder in (self.home, self.project):
            os.chown(folder, uid, uid)
            folder.chmod(0o700)
        self.environ = {
            "HOME": str(self.home),
            "PATH": f"{Path(self.python).parent}:/usr/bin:/bin",
            "JUPYTER_SANDBOX_SERVICE": str(service.socket),
        }

    def popen(self, *argv, environ={}, **options):  # noqa: B006
        who = {"user": self.uid, "group": self.uid, "extra_groups": self.groups}
        options = {"cwd": self.project, "env": self.environ | environ, "text": True, **who, **options}
        return subprocess.Popen(list(map(str, argv)), **options)

    def run(self, *argv, **options):
        with self.popen(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
            try:
                said = process.communicate(timeout=PATIENCE * 2)
            finally:
                process.kill()
        return subprocess.CompletedProcess(argv, process.returncode, *said)

    def command(self, *arguments, **options):
        """Run ``jupyter sandbox ...``."""
        return self.run(self.python, "-m", "kernel_provisioner.cli", *arguments, **options)

    def listing(self, *arguments):
        result = self.command(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


class Service:
    def __init__(self, config="", start=True):
        self.python = shared_python()
        self.root = _open_folder("jupyter-sandbox-service-")
        self.config, self.state = self.root / "sandbox.toml", self.root / "state"
        self.socket, self.log = self.root / "run/socket", self.root / "log"
        shutil.copytree(RUNTIMES / "runtimes", self.state / "runtimes", symlinks=True)
        self.configure(config)
        options = {"config": self.config, "socket": self.socket, "state": self.state, "user": SERVICE_UID}
        self.argv = [self.python, "-m", "kernel_provisioner.cli", "serve"]
        self.argv += [f"--{name}={value}" for name, value in options.items()]
        self.process = None
        if start:
            try:
                self.start()
            except BaseException:
                self.close()
                raise

    def configure(self, text):
        (draft := self.root / "draft").write_text(text)
        draft.replace(self.config)

    def user(self, uid, groups=()):
        return User(self, uid, groups)

    def start(self, prefix=()):
        before = self.log.stat().st_size if self.log.exists() else 0
        with self.log.open("a") as log:
            environ = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
            self.process = subprocess.Popen(
                [*prefix, *self.argv], cwd="/", env=environ, stdout=log, stderr=log
            )
        eventually(lambda: "Listening on" in self.log.read_text()[before:] or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        """Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(PATIENCE)

    def close(self):
        if self.process:
            self.stop()
        said = self.log.read_text() if self.log.exists() else ""
        remove_tree(self.root)
        assert "Traceback" not in said, said

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
