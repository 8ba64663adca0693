"""Drives real kernels from tests, as a blocking client would."""

import json
import os
import queue
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from kernel_provisioner import audit
from kernel_provisioner.control import sandboxes

ROOT = Path(__file__).resolve().parent.parent
ISOLATION = os.environ.get("SANDBOX_TEST_ISOLATION", "gvisor")
# The longest wait for something that should happen. An emulated machine sets it higher.
PATIENCE = float(os.environ.get("SANDBOX_TEST_PATIENCE", "60"))


def eventually(check, patience=PATIENCE):
    """Wait until ``check()`` is true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := check()):
        assert time.monotonic() < deadline, f"still false after {patience} s"
        time.sleep(0.02)
    return value


def kernel_spec(**settings):
    spec = json.loads((ROOT / "deploy/kernels/sandboxed-python/kernel.json").read_text())
    spec["metadata"]["kernel_provisioner"]["config"] = settings
    return spec


def manager_for(settings, manager_class=KernelManager, **options):
    manager = manager_class(kernel_name="sandboxed-python", **options)
    manager._kernel_spec = KernelSpec(**kernel_spec(**settings))
    return manager


def command(*arguments, **options):
    """Run ``jupyter sandbox ...``."""
    argv = [sys.executable, "-m", "kernel_provisioner.cli", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE * 2, **options)


@dataclass
class Result:
    reply: dict
    messages: list = field(default_factory=list)  # All of iopub, in order.

    def of(self, *types):
        return [each["content"] for each in self.messages if each["msg_type"] in types]

    def _stream(self, name):
        return "".join(each["text"] for each in self.of("stream") if each["name"] == name)

    @property
    def stdout(self):
        return self._stream("stdout")

    @property
    def stderr(self):
        """With the sandbox's notes, each a line that begins ``[sandbox]``."""
        return self._stream("stderr")

    @property
    def text(self):
        return next((each["data"]["text/plain"] for each in self.of("execute_result")), None)

    @property
    def error(self):
        """The exception's name, or None."""
        return self.reply.get("ename")


class Kernel:
    def __init__(self, manager, folder, **launch):
        self.manager = manager
        self.project = folder
        manager.start_kernel(cwd=str(folder), **launch)
        self.id = manager.kernel_id
        self.client = manager.client()
        self.client.start_channels()
        self._replies, self._published = {}, {}
        self.sync()

    def sync(self):
        """Wait until the client hears the kernel on both shell and iopub."""
        deadline = time.monotonic() + PATIENCE
        while True:
            asked = self.client.kernel_info()
            self.reply(asked)
            try:
                self.published(asked, patience=0.2)
                return
            except queue.Empty:
                assert time.monotonic() < deadline, "iopub is silent"

    def reply(self, msg_id, patience=PATIENCE):
        while msg_id not in self._replies:
            message = self.client.get_shell_msg(timeout=patience)
            self._replies[message["parent_header"]["msg_id"]] = message["content"]
        return self._replies.pop(msg_id)

    def published(
        self, msg_id, until=lambda m: m["content"].get("execution_state") == "idle", patience=PATIENCE
    ):
        """The request's iopub messages so far, once one of them meets ``until``."""
        mine = self._published.setdefault(msg_id, [])
        found = any(map(until, mine))
        while not found:
            message = self.client.get_iopub_msg(timeout=patience)
            parent = message["parent_header"].get("msg_id")
            self._published.setdefault(parent, []).append(message)
            found = parent == msg_id and until(message)
        return mine

    def published_so_far(self):
        """All that has been read from iopub, by request."""
        return [message for messages in self._published.values() for message in messages]

    def result(self, msg_id):
        return Result(self.reply(msg_id), self.published(msg_id))

    def run(self, code, **options):
        return self.result(self.client.execute(code, **options))

    def begin(self, code, **options):
        """Start a cell, and return its id once it is running."""
        msg_id = self.client.execute(f"print(end='.', flush=True)\n{code}", **options)
        self.published(msg_id, until=lambda message: message["msg_type"] == "stream")
        return msg_id

    def value(self, code):
        """Run a cell that must succeed, and return the literal that it ends in."""
        result = self.run(code)
        assert result.error is None, "\n".join(result.reply.get("traceback", []))
        return eval(result.text or "None", {"__builtins__": {}})

    def raises(self, code):
        """The name of the exception that ``code`` raises. This spares the time that a traceback takes."""
        catch = "except Exception as _error: _raised = type(_error).__name__"
        return self.value(f"_raised = None\ntry: exec({code!r})\n{catch}\n_raised")

    def restart(self, **options):
        self.manager.restart_kernel(**options)
        self.sync()

    def sandbox(self):
        return sandboxes.get(self.id)

    def status(self):
        """As `ps --json` and the panel get it."""
        return json.loads(json.dumps(sandboxes.get(self.id).status.to_json()))

    def records(self, type=None):
        """The audit log so far."""
        lines = (
            audit.log_path(Path(os.environ["JUPYTER_SANDBOX_HOME"]), self.id).read_bytes().split(b"\n")[:-1]
        )
        return [each for each in map(json.loads, lines) if type in (None, each["type"])]

    def stop(self, now=True):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=now)
