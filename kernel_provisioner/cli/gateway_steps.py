"""The steps by which macOS and Windows reach a Kernel Gateway in a Linux machine, ready to paste.

No command that they print works in the project: a sandbox may have left a program or a module there.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from shlex import quote
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ..errors import this_system
from ..system.paths import shipped

# deploy/start-gateway and the Lima template have the same port and paths.
_PORT = 9888
_ENVIRONMENT = "~/.sandbox-gateway"
_TOKEN = ".jupyter/sandbox-gateway-token"
_LAB = f"-P -m jupyterlab --gateway-url=http://127.0.0.1:{_PORT}"
_START = f"sh {_ENVIRONMENT}/share/jupyter-sandbox/start-gateway"
# Lima writes a shared folder's path into YAML without quotes, and into /etc/fstab.
_BREAKS_LIMA = re.compile(r"[,?\[\]{}\\]|: | #|[: ]$")


class _Step(NamedTuple):
    text: str
    commands: list[str]


def for_this_machine() -> str:
    on_windows = sys.platform == "win32"
    word = _powershell_word if on_windows else quote
    python = f"& {word(sys.executable)}" if on_windows else word(sys.executable)
    opening = f"Sandboxes need Linux, and this is {this_system()}."
    project = Path.cwd()
    if fault := _fault(project):
        machine = "WSL 2" if on_windows else "a Lima machine"
        return (
            f"{opening} JupyterLab can run here, with its kernels in a Kernel Gateway in {machine} or on a "
            f"server.\nThis folder cannot be shared with them: {fault}. Go to your project's folder, and run "
            "`jupyter sandbox setup` there for the steps."
        )
    wheel, steps = _wheel(project, python, word)
    if not find_spec("jupyterlab"):
        steps.append(_Step("Install JupyterLab:", ["cd ~", f"{python} -P -m pip install jupyterlab"]))
    steps += (_wsl if on_windows else _lima)(project, wheel, python)
    lines = [
        f"{opening} JupyterLab can run here, with its kernels in a Kernel",
        f"Gateway in a Linux machine. These steps share only {project} with the kernels.",
    ]
    numbered = [_Step(f"{number}. {text}", commands) for number, (text, commands) in enumerate(steps, 1)]
    for text, commands in (*numbered, *_server(project, wheel, python, word)):
        lines += ["", text, "", *(f"    {each}" for each in commands)]
    return "\n".join(lines)


def _fault(project: Path) -> str | None:
    home = Path.home().resolve()
    if any(project.samefile(each) for each in (home, *home.parents)):
        return "it is your home folder, or holds it"
    if sys.platform == "win32" and project.samefile(sys.prefix):  # Python loads DLLs from that folder.
        return "it is the Python environment that JupyterLab runs from"
    if not str(project).isprintable():
        return "its path has a character that cannot be printed"
    if sys.platform != "win32" and (found := _BREAKS_LIMA.search(str(project))):
        return f"Lima cannot mount a path with {found[0]!r} in it"
    return None


def _wheel(project: Path, python: str, word: Callable[[str], str]) -> tuple[Path, list[_Step]]:
    """The wheel for the Linux machine, and the step that gets it if it is not at hand.

    It comes from where this installation came from. A package index may have a stranger's under our name,
    and what lies in the project may have been changed by a sandbox.
    """
    installed = metadata.distribution("jupyter-sandbox")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    wheel = Path.home() / f"jupyter_sandbox-{installed.version}-py3-none-any.whl"
    source = origin.get("url", "")
    if control := origin.get("vcs_info"):
        source = f"{control['vcs']}+{source}@{control['commit_id']}"
    elif source.startswith("file:"):
        address = urlsplit(source)
        host = "" if address.netloc in ("", "localhost") else f"//{address.netloc}"
        source = url2pathname(host + address.path)
        if not os.path.exists(source) or Path(source).resolve().is_relative_to(project):
            source = ""
        elif source.endswith(".whl"):
            return Path(source), []
    if not source:
        return wheel, [_Step("Put jupyter-sandbox's wheel, as you first got it, at:", [str(wheel)])]
    build = f"{python} -P -m pip wheel --no-deps {word(source)}"
    return wheel, [_Step("Make a wheel for the Linux machine:", ["cd ~", build])]


def _lima(project: Path, wheel: Path, python: str) -> list[_Step]:
    # The name stands for the whole path, so that two projects of one name never get each other's machine.
    label = "".join(re.findall("[a-z0-9]", project.name.lower()))[:12]
    name = f"sandbox-{label}{'-' if label else ''}{hashlib.sha256(os.fsencode(project)).hexdigest()[:6]}"
    template = quote(str(shipped("deploy/lima") / "jupyter-sandbox.yaml"))
    shell = f"limactl shell --workdir / {name}"
    create = f"limactl create --tty=false --name {name} --param {quote(f'project={project}')} {template}"
    install = [
        f"limactl start {name}",
        f"limactl copy {quote(str(wheel))} {name}:/tmp/",
        f"{shell} install-gateway {quote(f'/tmp/{wheel.name}')}",
    ]
    use = [
        "cd ~",
        f"limactl start {name}",
        f"token=$({shell} sh -c 'cat ~/{_TOKEN}')",
        f"JUPYTER_GATEWAY_AUTH_TOKEN=$token {python} {_LAB} {quote(str(project))}",
    ]
    return [
        _Step("Install Lima 2.2 or later:", ["brew install lima"]),
        _Step("Make this project's machine:", [create]),
        _Step("Install the gateway in it. After an upgrade, do this again.", _chained(install)),
        _Step(
            f"Each time, start JupyterLab. Afterwards `limactl stop {name}` frees the port.", _chained(use)
        ),
    ]


def _wsl(project: Path, wheel: Path, python: str) -> list[_Step]:
    def in_linux(path: Path) -> str:
        return f'"$(wslpath {quote(str(path))})"'

    packages = ["cd ~", "sudo apt-get update", "sudo apt-get install -y python3-venv"]
    use = [
        "cd ~",
        f"$env:JUPYTER_GATEWAY_AUTH_TOKEN = wsl -d Debian cat '~/{_TOKEN}'",
        f"{python} {_LAB} {_powershell_word(str(project))}",
    ]
    return [
        _Step("In PowerShell, install WSL 2. Windows may need a restart.", ["wsl --install -d Debian"]),
        _Step(
            "In that Debian, which `wsl -d Debian` opens, install the gateway:",
            _chained([*packages, *_install(in_linux(wheel))]),
        ),
        _Step(
            "Each time, start the gateway in Debian, and leave it running:", [f"{_START} {in_linux(project)}"]
        ),
        _Step("Then start JupyterLab in PowerShell:", use),
    ]


def _server(project: Path, wheel: Path, python: str, word: Callable[[str], str]) -> list[_Step]:
    read = f"ssh HOST cat {_TOKEN}"
    lab = f"{python} {_LAB} {word(str(project))}"
    if sys.platform == "win32":
        use = [f"$env:JUPYTER_GATEWAY_AUTH_TOKEN = {read}", lab]
    else:
        use = [f"JUPYTER_GATEWAY_AUTH_TOKEN=$({read}) {lab}"]
    tunnel = f"-o ExitOnForwardFailure=yes -L 127.0.0.1:{_PORT}:127.0.0.1:{_PORT}"
    connect = ["cd ~", f"scp {word(str(wheel))} HOST:", f"ssh {tunnel} HOST"]
    there = _chained([*_install(quote(f"./{wheel.name}")), f"{_START} FOLDER"])
    return [
        _Step("Or use a Linux server, HOST, with Python 3.11 or later. Send the wheel and log in:", connect),
        _Step("There, start the gateway and leave it running. The kernels see only that FOLDER.", there),
        _Step("In another terminal here:", ["cd ~", *use]),
    ]


def _install(wheel: str) -> list[str]:
    return [
        f"python3 -I -m venv {_ENVIRONMENT}",
        f"{_ENVIRONMENT}/bin/pip install {wheel} jupyter-kernel-gateway",
        f"{_ENVIRONMENT}/bin/jupyter-sandbox setup",
    ]


def _chained(commands: list[str]) -> list[str]:
    """One command for a POSIX shell, which stops at a failure and leaves no pasted line to a prompt."""
    return [*(f"{each} &&" for each in commands[:-1]), commands[-1]]


def _powershell_word(text: str) -> str:
    """PowerShell also takes the curly single quotes for quotes."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
