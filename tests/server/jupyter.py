"""Starts a Jupyter server on loopback, and calls the extension's routes."""

import json
import os
import secrets
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import requests
from jupyter_client import BlockingKernelClient
from jupyter_server.auth import Authorizer

from tests.kernels import PATIENCE, ROOT, eventually


class HeaderAuthorizer(Authorizer):
    """Refuses what the request's own ``X-Refuse: ACTION RESOURCE`` names."""

    def is_authorized(self, handler, user, action, resource):
        return handler.request.headers.get("X-Refuse") != f"{action} {resource}"


class Server:
    def __init__(self, folder, arguments=(), environment=()):
        self.project, self.policy = folder / "project", folder / "sandbox.toml"
        self.log, self.token = folder / "log", secrets.token_hex(16)
        self._runtime = folder / "runtime"
        self.project.mkdir(exist_ok=True)
        self.policy.write_text('isolation = "gvisor"\npool_size = 0\npreload = "off"\n')
        environment = os.environ | {
            "JUPYTER_TOKEN": self.token,
            "JUPYTER_RUNTIME_DIR": str(self._runtime),
            "JUPYTER_SANDBOX_POLICY": str(self.policy),
            **dict(environment),
        }
        others = {name: False for name in ("jupyterlab", "jupyter_lsp", "notebook", "notebook_shim")}
        command = [
            *(sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            *(f"--ServerApp.root_dir={self.project}", "--ServerApp.base_url=/user/ada/"),
            *(f"--ServerApp.jpserver_extensions={others}", "--ServerApp.terminals_enabled=False"),
            *(f"--ServerApp.authorizer_class={__name__}.HeaderAuthorizer", *arguments),
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            eventually(lambda: "is running at" in self.log.read_text() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log.read_text()
            written = self._runtime / f"jpserver-{self.process.pid}.json"
            eventually(lambda: written.exists() and written.read_text().endswith("}"))
            self.url = json.loads(written.read_text())["url"]
            eventually(self._listens)  # It says that it runs a moment before it does.
        except BaseException:
            self.stop()
            raise

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(self.url).port)) == 0

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def call(self, method, path, *, token=True, headers=(), **options):
        """``path`` is below the extension's prefix or, from a slash, below the base URL."""
        url = self.url + (path[1:] if path.startswith("/") else f"jupyter-sandbox/v1/{path}")
        headers = dict(headers) | ({"Authorization": f"token {self.token}"} if token else {})
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, url, headers=headers, timeout=PATIENCE, **options)

    def get(self, path, **query):
        response = self.call("GET", path, params=query)
        assert response.ok, response.text
        return response.json()

    def post(self, path, /, **body):
        response = self.call("POST", path, json=body)
        assert response.ok, response.text
        return response.json()

    def start_kernel(self, name):
        return self.post("/api/kernels", name=name, path="")["id"]

    def client(self, kernel_id):
        client = BlockingKernelClient(connection_file=str(self._runtime / f"kernel-{kernel_id}.json"))
        client.load_connection_file()
        client.start_channels()
        return client
