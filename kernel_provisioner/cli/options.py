"""The settings as options of a command."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import click

from ..errors import SandboxError
from ..policy import SETTINGS, Policy, places
from ..policy.layers import check_layer

PROBE_TIMEOUT = 60.0  # For another environment's Python to start, perhaps from a network disk.
_PROBE = "import importlib.util, sys; sys.exit(3 if importlib.util.find_spec('ipykernel') is None else 0)"


def checked_settings(options: dict[str, Any], where: str) -> dict[str, Any]:
    """The settings as they were typed, which reads best, once they are known to be good."""
    given = {key: value for key, value in options.items() if value not in (None, ())}
    config = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    config |= {key: [] for key, value in config.items() if value == [""]}  # This is how none is typed.
    if config.get("preload") in (["auto"], ["off"]):
        config["preload"] = config["preload"][0]
    if "secrets" in config:
        try:
            config["secrets"] = tomllib.loads("\n".join(config["secrets"]))
        except tomllib.TOMLDecodeError:
            example = """'API_KEY = {env = "API_KEY", hosts = ["api.example.org"]}'"""
            raise click.BadParameter(f"write each as {example}.", param_hint="--secrets") from None
    parsed = check_layer(config, where, Path.cwd(), places.home_of(os.environ))
    # Paths start from here, not from each notebook. A URL is kept as its rule, without any password.
    exact = ("project", "mounts", "image", "allow_hosts", "deny_hosts", "inspect_hosts", "secrets")
    return config | {key: parsed[key] for key in exact if key in parsed}


def interpreter(given: str) -> str:
    path = os.path.expanduser(given)
    found = shutil.which(os.path.join(path, "bin/python") if os.path.isdir(path) else path)
    if found is None:
        raise SandboxError(f"There is no Python at {given}. Name an environment's folder or its bin/python.")
    found = os.path.abspath(found)  # Not resolved: a virtual environment's interpreter is a link out of it.
    try:
        status = subprocess.run([found, "-c", _PROBE], cwd="/", capture_output=True, timeout=PROBE_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{found} did not start within {PROBE_TIMEOUT:g} s.") from None
    if status.returncode == 3:
        raise SandboxError(f"{found} has no ipykernel. Run `{found} -m pip install ipykernel` first.")
    if status.returncode:
        raise SandboxError(f"{found} does not run as a Python 3. Name an environment's bin/python.")
    return found


def setting_options() -> list[click.Option]:
    return [
        click.Option(
            [f"--{name.replace('_', '-')}"],
            multiple=name == "preload" or isinstance(getattr(Policy(), name, None), tuple | dict),
            metavar="VALUE",
            help=setting.help,
        )
        for name, setting in SETTINGS.items()
    ]
