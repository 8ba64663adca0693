"""A real Kernel Gateway on loopback."""

import os
import secrets
import subprocess
import sys
import tempfile

from tests.deploy.web import Api, free_port
from tests.kernels import PATIENCE, ROOT, eventually

CONFIG = ROOT / "deploy/jupyter_kernel_gateway_config.py"
GATEWAY = [sys.executable, "-P", "-m", "kernel_gateway", f"--config={CONFIG}"]
ROUTES = "jupyter-sandbox/v1/"


class Gateway(Api):
    """By default it has the shipped configuration. ``popen`` may start it as another user."""

    def __init__(self, project, argv=GATEWAY, token=None, environ=(), base="", popen=None):
        port = free_port()
        self.project, self.place = project, f"127.0.0.1:{port}"
        super().__init__(f"http://{self.place}/{base}", secrets.token_hex(16) if token is None else token)
        argv = [*argv, "--ip=127.0.0.1", f"--port={port}", f"--KernelGatewayApp.base_url=/{base}"]
        environ = {"KG_AUTH_TOKEN": self.token, **dict(environ)}
        with tempfile.TemporaryFile("w+") as log:
            options = {"cwd": project, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            if popen:
                self.process = popen(*argv, environ=environ, **options)
            else:
                # A socket's path must be short.
                runtime = os.path.join(os.path.dirname(os.environ["JUPYTER_SANDBOX_HOME"]), "run")
                environ = os.environ | {"JUPYTER_RUNTIME_DIR": runtime} | environ
                self.process = subprocess.Popen(argv, env=environ, **options)
            try:
                eventually(lambda: self.answers() or self.process.poll() is not None)
                assert self.process.poll() is None, (log.seek(0), log.read())[1]
            except BaseException:
                self.stop()
                raise

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
