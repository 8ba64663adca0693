"""A restart that cannot start a sandbox, on a server of its own because the test ends it."""

import signal

import pytest

from tests.kernels import PATIENCE, eventually
from tests.server.jupyter import Server


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_cells_say_why_a_restart_failed_and_the_next_one_loses_nothing(
    sandbox_home, tmp_path_factory, transport
):
    folder = tmp_path_factory.mktemp("restart")
    ipc = ["--KernelManager.transport=ipc", f"--KernelManager.ip={folder}/k"]
    server = Server(folder, ipc if transport == "ipc" else [])
    try:
        kernel_id, good = server.start_kernel("sandboxed-python"), server.policy.read_text()

        def run(code):
            client = server.client(kernel_id)
            try:
                return client.execute(code, reply=True, timeout=PATIENCE)["content"]
            finally:
                client.stop_channels()

        def failure():
            return server.get(f"kernels/{kernel_id}").get("failure")

        def restart(settings):
            server.policy.write_text(settings)
            server.post(f"/api/kernels/{kernel_id}/restart")
            return failure()

        assert run("open('/tmp/kept', 'w').close()")["status"] == "ok"
        first, second = (restart(good + 'cell_timout = "5m"\n') for _ in range(2))
        assert "cell_timout" in first["message"] and first["id"] != second["id"]
        reply = run("open('ran', 'w')")
        assert (reply["ename"], reply["evalue"]) == ("SandboxError", first["message"])
        assert server.call("POST", f"/api/kernels/{kernel_id}/interrupt").ok and failure()

        assert restart(good) is None
        assert run("open('/tmp/kept').close()")["status"] == "ok"
        assert not (server.project / "ran").exists()

        server.policy.write_text(good + "[")
        server.post(f"kernels/{kernel_id}/stop")  # Jupyter takes that for a crash, and restarts it by itself.
        eventually(failure)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0
    finally:
        server.stop()
