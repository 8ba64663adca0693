"""``jupyter sandbox doctor``: what this machine can isolate and enforce, each tried for real.

The checks import what they need themselves, because most of this package loads on Linux only.
"""

import json
import os
import platform
import shutil
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Literal

import click

from ..client import service
from ..client.settings import resolve, temporary_parent
from ..client.state import state_home
from ..control import sandboxes
from ..errors import SandboxError
from ..policy import Resolved, show_isolation
from ..protocol.service import version
from .report import reported
from .text import inert

ROOM = 2 << 30  # Free bytes in the state directory below which a snapshot and its logs may not fit.
KERNEL_PATIENCE = 120.0  # Seconds for a started kernel's first replies, on a loaded machine.

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}

Finding = tuple[Literal["ok", "warn", "fail"], str]  # "fail" means that no kernel can start.


@click.command("doctor")
@click.option("--kernel", default="sandboxed-python", show_default=True, help="The kernelspec to try.")
@click.option("--json", "as_json", is_flag=True, help="One object a line.")
@click.option(
    "--report", is_flag=True, help="Also try and time each backend, and write a file for a bug report."
)
def doctor_command(kernel: str, as_json: bool, report: bool) -> None:
    """Try each thing that a sandbox needs, and give the remedy for each lack."""
    failed = False
    for name, (status, text) in reported(_findings(kernel), kernel) if report else _findings(kernel):
        failed |= status == "fail"
        if as_json:
            click.echo(json.dumps({"check": name, "status": status, "text": text}))
        else:
            label = click.style(f"{status:<4}", fg=_COLOURS[status])
            click.echo(f"{label}  {name:<9} {_wrapped(text, indent=16)}")
    if failed:
        raise SystemExit(1)


def _wrapped(text: str, indent: int) -> str:
    width = max(shutil.get_terminal_size((10_000, 0)).columns - indent, 40)  # Unwrapped, but for a terminal.
    lines: list[str] = []
    for paragraph in map(inert, text.splitlines()):
        if paragraph.startswith("sudo "):  # It is to be copied, and a line break would spoil it.
            lines.append(paragraph)
        else:
            lines += textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * indent).join(lines)


def _findings(kernel: str) -> Iterator[tuple[str, Finding]]:
    failed = False
    checks = _CHECKS
    if service.socket_path():  # What this process could do by itself says nothing.
        own = () if service.is_administrator() else ("policy", "sandbox")
        checks = {"service": _service} | {name: _CHECKS[name] for name in own}
    for name, check in checks.items():
        if failed and (check is try_kernel or "service" in checks or platform.system() != "Linux"):
            return
        try:
            finding = check(kernel)
        except (SandboxError, OSError) as error:
            finding = "fail", str(error)
        failed |= finding[0] == "fail"
        yield name, finding


def _service(kernel: str) -> Finding:
    from ..backends.obstacles import explain_to_administrator

    service.connect().close()
    if service.is_administrator() and (found := explain_to_administrator()):
        return "fail", found
    text = f"The machine's service answers at {service.socket_path()}, with version {version()}."
    if service.is_administrator():
        text += " To try a kernel in it, run this as an ordinary user."
    return "ok", text


def _machine(kernel: str) -> Finding:
    from ..backends.obstacles import explain

    found = explain()
    return ("fail", "\n".join(found)) if found else ("ok", "Namespaces and FUSE work.")


def _state(kernel: str) -> Finding:
    from ..policy import show_size
    from ..system.paths import private_directory

    state = state_home()
    remedy = "Set JUPYTER_SANDBOX_HOME to another folder."
    try:
        with tempfile.TemporaryFile(dir=private_directory(state), buffering=0) as file:
            file.write(b"trial")
    except OSError as error:
        return "fail", f"Cannot write in {state}: {error.strerror}. {remedy}"
    if os.statvfs(state).f_flag & os.ST_NOEXEC:
        return "warn", f"{state} is mounted noexec, so a runtime that setup puts there cannot run. {remedy}"
    if (free := shutil.disk_usage(state).free) < ROOM:
        return "warn", f"{state} has only {show_size(free >> 20 << 20)} free. Run `jupyter sandbox gc`."
    return "ok", f"{state} has {show_size(free >> 30 << 30)} free."


def _resolved(kernel: str) -> Resolved:
    from .policy import kernel_config

    config = kernel_config(kernel)
    config.pop("python", None)
    return resolve(Path.cwd(), kernelspec=config)


def _wants_container(kernel: str) -> bool:
    try:
        return _resolved(kernel).policy.isolation == "container"
    except SandboxError:  # The policy's own check says why.
        return False


def _policy(kernel: str) -> Finding:
    from ..policy import find_project, places

    resolved = _resolved(kernel)
    try:
        home = places.home_of(os.environ)
        project = find_project(Path.cwd(), resolved.policy, home=home, state=state_home(), create=False)
    except SandboxError as error:
        return "warn", f"A notebook in this folder would not start. {error}"
    if resolved.notes:
        return "warn", "\n".join(resolved.notes)
    return "ok", f"The {resolved.policy.profile} profile. A notebook here shares {project.root or 'nothing'}."


def _gvisor(kernel: str) -> Finding:
    from ..backends.firecracker import known_obstacle
    from ..runtimes import page_size
    from ..runtimes.runsc import find_runsc, is_old, pinned_release, runsc_release

    if why := page_size.obstacle():
        return "warn" if _wants_container(kernel) else "fail", why
    try:
        runsc = find_runsc(state_home())
    except SandboxError as error:
        needless = known_obstacle(state_home()) == (True, None) or _wants_container(kernel)
        return "warn" if needless else "fail", str(error)
    try:
        release = runsc_release(runsc)
    except SandboxError as error:
        return "fail", f"{error}. Run `jupyter sandbox setup`."
    if not is_old(release, date.today()):
        return "ok", f"{runsc} ({release or 'no release date'})"
    remedy = "Run `jupyter sandbox setup --runsc-source release` for a newer one."
    if is_old(date.fromisoformat(pinned_release()[0][:8]), date.today()):
        remedy = "Upgrade jupyter-sandbox, whose own pinned release is old too."
    return "warn", f"{runsc} is old ({release}), so it lacks gVisor's later security fixes. {remedy}"


def _microvm(kernel: str) -> Finding:
    from .microvm import examine

    works, text = examine(state_home())
    return "ok" if works else "warn", text


def _container(kernel: str) -> Finding:
    from ..backends.container import Container, find_runc

    wanted = _wants_container(kernel)
    try:
        runc = find_runc()
    except SandboxError as error:
        return ("fail", str(error)) if wanted else ("ok", f"Not in use. {error}")
    if wanted:
        return "warn", f"This kernel runs under {runc}. {Container.caveat}"
    return "ok", f'Not in use. {runc} would serve isolation = "container", which is weaker.'


def _gpu(kernel: str) -> Finding:
    from .gpu import examine

    fine, text = examine(state_home(), kernel)
    return "ok" if fine else "warn", text


def _limits(kernel: str) -> Finding:
    from ..backends.cgroups import report

    found = report()
    if found.weaker:
        return "warn", "\n".join([*dict.fromkeys(found.weaker.values()), found.remedy])
    return "ok", f"Memory, CPUs and processes are limited by {found.how}."


def try_kernel(kernel: str) -> Finding:
    """Start the kernel as Jupyter does, and see from a cell that a file beside its project is not there."""
    from queue import Empty

    from jupyter_client.manager import KernelManager

    parent = temporary_parent()
    if service.socket_path() and not parent and os.access(".", os.W_OK):  # It may have a /tmp of its own.
        parent = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="jupyter-sandbox-doctor-", dir=parent) as folder:
        project, outside = Path(folder, "project"), Path(folder, "outside")
        project.mkdir()
        outside.touch()
        manager = KernelManager(kernel_name=kernel)
        manager.log.disabled = True  # It would print a failed start's traceback.
        manager.start_kernel(cwd=str(project))
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(KERNEL_PATIENCE)
            asked = {"seen": f"__import__('os').path.exists({str(outside)!r})"}
            reply = client.execute("", user_expressions=asked, reply=True, timeout=KERNEL_PATIENCE)
            seen = reply["content"]["user_expressions"]["seen"]["data"]["text/plain"]
            status = sandboxes.get(str(manager.kernel_id)).status
        except (Empty, RuntimeError, KeyError, TimeoutError):
            return "fail", "A kernel started but ran no cell. `jupyter sandbox audit show last` may say why."
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    if seen != "False":
        return "fail", f"A cell can see {outside}, which is outside its project. Please report this."
    isolation = show_isolation(status.isolation)
    text = f"A cell ran with {isolation} isolation, and could not see a file beside its project."
    if status.gpus:
        start = "started cold" if status.boot == "cold" else "was restored from a snapshot"
        text += f" It had {', '.join(status.gpus)}, and {start}."
    if status.unlisted_driver:
        return "warn", f"{text} The GPU's driver is unlisted (weaker)."
    return "ok", text


# Each takes the kernelspec's name. A SandboxError or an OSError is a failure.
_CHECKS: dict[str, Callable[[str], Finding]] = {
    "machine": _machine,
    "state": _state,
    "policy": _policy,
    "gvisor": _gvisor,
    "microvm": _microvm,
    "container": _container,
    "gpu": _gpu,
    "limits": _limits,
    "sandbox": try_kernel,
}
