"""The examples of docs/default-kernel.md, as a user would follow them."""

import json
import os
import re
import shlex
from pathlib import Path

from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from traitlets.config import PyFileConfigLoader

from kernel_provisioner.policy import resolve
from tests.gates.files.gate import plant
from tests.kernels import ROOT, command

PAGE = (ROOT / "docs/default-kernel.md").read_text()


def examples(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def test_the_page_works_from_top_to_bottom(start, project, tmp_path):
    home, (cell, server_config) = tmp_path / "home", examples("python")
    settings = 'isolation = "gvisor"\n' + "".join(examples("toml"))
    plant(home, {".jupyter/sandbox.toml": settings, "datasets/sales.csv": "region,n\na,1\na,2\n"})
    (home / "results").mkdir()
    plant(project, {".env": "API_KEY=the-real-key-123\n"})
    kernel = start(environ={"HOME": str(home)})
    assert kernel.run(cell).stderr == ""
    assert (home / "results/by_region.csv").read_text() == "region,n\na,3\n"
    assert kernel.value("import os; os.environ['API_KEY']").startswith("sandbox-")

    plant(tmp_path, {"server.py": server_config})
    config = PyFileConfigLoader(str(tmp_path / "server.py")).load_config()
    assert AsyncMappingKernelManager(config=config).default_kernel_name == "sandboxed-python"

    environ = {**os.environ, "HOME": str(home)}
    installed = command(*shlex.split(examples("sh")[0].replace("\\\n", ""))[2:], env=environ)
    assert installed.returncode == 0, installed.stderr
    spec = json.loads(Path(home, ".local/share/jupyter/kernels/strict/kernel.json").read_text())
    own = spec["metadata"]["kernel_provisioner"]["config"]
    strict = resolve(
        project, kernelspec={k: v for k, v in own.items() if k != "python"}, environ=environ
    ).policy
    assert not any((strict.persist, strict.allow_hosts, strict.mounts, strict.ports, strict.secrets))
    assert strict.unlisted_hosts == "deny"
