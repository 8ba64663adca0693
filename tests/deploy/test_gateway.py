"""A real Kernel Gateway with the shipped configuration, and a Jupyter server "elsewhere" that uses it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_provisioner import audit
from kernel_provisioner.policy import SETTINGS
from tests.deploy.gateway import CONFIG, GATEWAY, ROUTES, Gateway
from tests.deploy.web import Api, free_port
from tests.kernels import PATIENCE, ROOT, command, eventually
from tests.server.jupyter import Server


@pytest.fixture(scope="module")
def gateway(sandbox_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    for each in (folder / "project", folder / "other"):
        each.mkdir()
        (each / f"{each.name}.txt").touch()
    with Gateway(folder / "project") as gateway:
        gateway.other = folder / "other"
        yield gateway


def start_record(state, kernel_id):
    return next(audit.LogReader(audit.log_path(state, kernel_id)).records())


def test_a_server_elsewhere_runs_cells_in_the_gateways_project(sandbox_home, gateway, tmp_path):
    options = [f"--gateway-url={gateway.url[:-1]}", f"--GatewayClient.auth_token={gateway.token}"]
    server = Server(tmp_path, options)
    try:
        laptop = Api(server.url, server.token)
        eventually(laptop.answers)
        assert list(laptop.ask("GET", "api/kernelspecs")["kernelspecs"]) == ["sandboxed-python"]
        session = laptop.ask(
            "POST", "api/sessions", path="a.ipynb", type="notebook", kernel={"name": "sandboxed-python"}
        )
        kernel = session["kernel"]["id"]
        code = "import os; kept = open('made.txt', 'w').close(); print(os.uname().nodename, os.getcwd())"
        assert laptop.run(kernel, code) == f"sandbox {gateway.project}\n"
        assert (gateway.project / "made.txt").exists() and not list(server.project.iterdir())
        assert server.get(f"kernels/{kernel}")["status"]["project"] == str(gateway.project)

        laptop.ask("POST", f"api/kernels/{kernel}/restart")
        assert laptop.run(kernel, "print('kept' in dir())") == "False\n"
        laptop.ask("DELETE", f"api/sessions/{session['id']}")
    finally:
        server.stop()
    assert "made.txt" in command("audit", "show", kernel).stdout
    assert json.loads(command("audit", "verify", kernel, "--json").stdout)["status"] == "intact"


def test_the_script_starts_a_locked_gateway_with_a_private_token(sandbox_home, tmp_path):
    project, port = tmp_path / "Q3 'draft' $HOME", free_port()
    project.mkdir()
    script = ["sh", Path(sys.prefix, "share/jupyter-sandbox/start-gateway"), project]
    token, url = Path.home() / ".jupyter/sandbox-gateway-token", f"http://127.0.0.1:{port}/"
    environ = os.environ | {"KG_PORT": str(port), "JUPYTER_RUNTIME_DIR": str(sandbox_home.parent / "run")}
    with subprocess.Popen(script, env=environ) as process:
        try:
            eventually(Api(url, None).answers)
            assert Api(url, None).call("POST", "api/kernels").status_code == 401
            gateway = Api(url, token.read_text().strip())
            assert list(gateway.ask("GET", "api/kernelspecs")["kernelspecs"]) == ["sandboxed-python"]
            kernel = gateway.ask("POST", "api/kernels")["id"]
            assert gateway.run(kernel, "import os; print(os.getcwd())") == f"{project}\n"
        finally:
            process.terminate()
    assert token.stat().st_mode & 0o777 == 0o600
    token.chmod(0o644)
    refused = subprocess.run(script, env=environ, capture_output=True, text=True, timeout=PATIENCE)
    assert refused.returncode == 1 and "Other users may have read" in refused.stderr


def test_no_request_widens_the_policy_or_chooses_the_project(sandbox_home, gateway, tmp_path):
    wide = tmp_path / "wide.toml"
    wide.write_text((Path.home() / ".jupyter/sandbox.toml").read_text() + 'allow_hosts = ["example.org"]')
    wishes = dict.fromkeys(SETTINGS, "off") | {"allow_hosts": "example.org", "policy": str(wide)}
    wishes |= dict.fromkeys(("project", "mounts", "working_dir", "home"), str(gateway.other))
    prefixes = ("KERNEL_", "KERNEL_SANDBOX_", "KERNEL_JUPYTER_SANDBOX_", "JUPYTER_SANDBOX_")
    env = {prefix + name.upper(): value for prefix in prefixes for name, value in wishes.items()}
    usual = gateway.ask("POST", "api/kernels")["id"]
    asking = gateway.ask("POST", "api/kernels", name="sandboxed-python", env=env, path="../other")["id"]
    assert gateway.run(asking, "import os; print(os.getcwd())") == f"{gateway.project}\n"

    assert start_record(sandbox_home, asking)["policy"] == start_record(sandbox_home, usual)["policy"]
    assert start_record(sandbox_home, asking)["project"] == str(gateway.project)
    seen = gateway.run(asking, f"import os; print(os.path.exists('{gateway.other}'), dict(os.environ))")
    assert seen.startswith("False") and "KERNEL_" not in seen and gateway.token not in seen
    for kernel in (usual, asking):
        gateway.ask("DELETE", f"api/kernels/{kernel}")


def test_it_starts_no_ordinary_kernel(gateway):
    assert not gateway.call("POST", "api/kernels", name="python3").ok
    assert "python3" not in [each["name"] for each in gateway.ask("GET", "api/kernels")]


def test_it_needs_a_token(sandbox_home, gateway, project):
    assert Api(gateway.url, "wrong").call("POST", "api/kernels").status_code == 401
    argv = [*GATEWAY, f"--port={free_port()}"]
    result = subprocess.run(argv, cwd=project, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and "Set KG_AUTH_TOKEN" in result.stderr


@pytest.mark.parametrize(
    ("option", "variable", "words"),
    [
        (None, "PYTHONPATH", "Keep it off PYTHONPATH"),
        (None, "PATH", "Take it off PATH"),
        ("--config=config.py", None, "Keep the configuration file elsewhere"),
        ("--JupyterWebsocketPersonality.env_whitelist=JUPYTER_SANDBOX_POLICY", None, "env_whitelist"),
        ("--MultiKernelManager.kernel_manager_class=builtins.object", None, "does not know builtins.object"),
    ],
)
def test_it_does_not_start_if_a_client_could_get_around_the_lock(
    sandbox_home, project, option, variable, words
):
    shutil.copy(CONFIG, project / "config.py")
    argv = GATEWAY[:-1] if option == "--config=config.py" else GATEWAY
    argv = [*argv, f"--port={free_port()}", *filter(None, [option])]
    environ = os.environ | {"KG_AUTH_TOKEN": "token"} | ({variable: str(project)} if variable else {})
    result = subprocess.run(argv, cwd=project, env=environ, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and words in result.stderr, result.stderr


def test_the_documented_command_is_locked_even_if_its_configuration_file_is_missing(sandbox_home, project):
    documented = re.search(r"jupyter kernelgateway (.*?)```", (ROOT / "docs/gateway.md").read_text(), re.S)
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}/", secrets.token_hex(16))
    argv = [*GATEWAY[:-1], *documented[1].replace("\\", "").split(), "--ip=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen(argv, cwd=project, env=os.environ | {"KG_AUTH_TOKEN": api.token})
    try:
        eventually(api.answers)
        assert list(api.ask("GET", "api/kernelspecs")["kernelspecs"]) == ["sandboxed-python"]
        assert api.ask("GET", f"{ROUTES}logs")["logs"] == []
    finally:
        process.terminate()
        process.wait(PATIENCE)


def test_it_does_not_start_if_the_lock_cannot_be_imported(sandbox_home, project, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/kernel_provisioner.py").write_text("raise RuntimeError('half installed')")
    environ = os.environ | {"KG_AUTH_TOKEN": "token", "PYTHONPATH": str(tmp_path / "site")}
    argv = [*GATEWAY, f"--port={free_port()}"]
    result = subprocess.run(argv, cwd=project, env=environ, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1 and "Cannot lock the gateway" in result.stderr
