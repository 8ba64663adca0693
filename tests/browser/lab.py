"""A real JupyterLab on loopback, and a notebook in it as a user sees it."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time

import nbformat
from playwright.sync_api import expect

from tests.kernels import ISOLATION

PLAIN, SANDBOXED = "python3", "sandboxed-python"
WAIT = 90  # Seconds for anything that should happen, on a loaded machine.

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # Every cell is in the page.
    "docmanager-extension/plugin": {"autosave": False},
}
# Lab hides the other tabs with a class or with a style, as its setting hiddenMode says.
IN_FRONT = ".jp-NotebookPanel:not(.lm-mod-hidden, [style*='content-visibility: hidden'])"


class Lab:
    """The server. It serves ``project``, and reads the sandbox's settings from ``policy``."""

    def __init__(self, folder, environment=(), arguments=()):
        self.project = folder / "project"
        self.policy = folder / "sandbox.toml"
        self.log = folder / "lab.log"
        self.token = secrets.token_hex(16)
        self.project.mkdir()
        self.configure()
        for plugin, values in _SETTINGS.items():
            path = folder / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(values))
        self.environment = {
            **os.environ,
            **dict(environment),
            "JUPYTER_CONFIG_DIR": str(folder / "config"),
            "JUPYTER_DATA_DIR": str(folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
            "IPYTHONDIR": str(folder / "ipython"),
            "JUPYTER_SANDBOX_POLICY": str(self.policy),
            "JUPYTER_TOKEN": self.token,
            "PYTHONFAULTHANDLER": "1",
        }
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
            *("--port=0", "--expose-app-in-browser", "--LabApp.extension_manager=readonly", *arguments),
        ]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=self.project, env=self.environment, stdout=log, stderr=log
            )
        try:
            self.url = self._wait_for_url(folder / "runtime" / f"jpserver-{self._process.pid}.json")
        except BaseException:
            self.stop()
            raise

    def _wait_for_url(self, info):
        deadline = time.monotonic() + WAIT
        while self._process.poll() is None and time.monotonic() < deadline:
            if "is running at" in self.log.read_text():
                return json.loads(info.read_text())["url"]
            time.sleep(0.1)
        raise AssertionError(f"JupyterLab did not start:\n{self.log.read_text()}")

    def configure(self, **settings):
        """Choose the settings of the kernels that start from now on."""
        settings = {"isolation": ISOLATION, "pool_size": 0, "preload": "off", **settings}
        self.policy.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(WAIT)
        except subprocess.TimeoutExpired:
            self._process.send_signal(signal.SIGABRT)  # Each of its threads then prints where it is.
            self._process.wait(WAIT)
            raise AssertionError(f"JupyterLab did not exit:\n{self.log.read_text()[-8000:]}") from None
        finally:
            self._process.kill()

    def visit(self, page, path=""):
        """Load Lab in a workspace of its own, with the file at ``path`` open."""
        tree = f"/tree/{path}" if path else ""
        page.goto(f"{self.url}lab/workspaces/{secrets.token_hex(4)}{tree}?token={self.token}")
        page.wait_for_function("window.jupyterapp !== undefined")
        page.evaluate("jupyterapp.restored.then(() => null)")
        page.locator("#jupyterlab-splash").wait_for(state="detached")

    def open(self, page, name):
        self.visit(page, name)
        notebook = Notebook(page, self.project / name)
        notebook.wait_for_widgets()
        return notebook

    def create(self, page, cells, kernel=SANDBOXED):
        """Write a notebook of these code cells, open it, and wait for its kernel."""
        name = f"{secrets.token_hex(4)}.ipynb"
        document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        document.metadata.kernelspec = {"name": kernel, "display_name": kernel, "language": "python"}
        nbformat.write(document, self.project / name)
        return self.open(page, name)

    def end_kernels(self, request):
        """``request`` is a browser context's HTTP client."""
        headers = {"Authorization": f"token {self.token}"}
        for session in request.get(f"{self.url}api/sessions", headers=headers).json():
            request.delete(f"{self.url}api/sessions/{session['id']}", headers=headers)


class Notebook:
    """The notebook that is in front."""

    PANEL = "jupyterapp.shell.currentWidget"

    def __init__(self, page, path):
        self.page = page
        self.path = path
        page.wait_for_function(f"{self.PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    @property
    def kernel_id(self):
        return self.page.evaluate(f"{self.PANEL}.sessionContext.session.kernel.id")

    def command(self, name, **arguments):
        """Run one of Lab's commands to its end."""
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)"
        self.page.evaluate(script, [name, arguments])

    def cell(self, index):
        return self.page.locator(f"{IN_FRONT} .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def source(self, index):
        return self.page.evaluate(f"{self.PANEL}.model.cells.get({index}).sharedModel.getSource()")

    def select(self, index):
        self.page.evaluate(f"{self.PANEL}.content.activeCellIndex = {index}")
        self.cell(index).evaluate("cell => cell.scrollIntoView()")

    def run(self, index):
        """Run one cell to its end, and return its output area."""
        self.select(index)
        self.command("notebook:run-cell")
        return self.output(index)

    def wait_for_widgets(self):
        """Wait until a notebook that was just opened shows the widgets that it has restored.

        jupyterlab_widgets 3.0.17 polls for a model for two seconds, and does not look again after its last
        pause. A model that arrives in that pause stays "not found", on any kernel, until its output is drawn
        again. Changing an output's trust draws it again.
        """
        expect(self.page.get_by_text("Loading widget...")).to_have_count(0)
        self.page.evaluate(
            f"""() => {{
                for (const cell of {self.PANEL}.content.widgets) {{
                    if (cell.outputArea?.node.textContent.includes('model not found')) {{
                        cell.model.outputs.trusted = false;
                        cell.model.outputs.trusted = true;
                    }}
                }}
            }}"""
        )

    def save(self):
        self.page.evaluate(f"{self.PANEL}.context.save()")
        return nbformat.read(self.path, as_version=4)
