"""The commands on macOS and Windows. ``setup`` and ``doctor`` print the way in, and the others refuse."""

import io
import json
import os
import sys
from pathlib import Path

import click
from jupyter_core.paths import jupyter_data_dir

from ..errors import needs_linux
from ..locations import own_state
from . import gateway_steps
from .report import reported
from .report.steps import Finding

# The options that a command has on Linux are accepted, so that they get the same answer.
_ANY_ARGUMENTS = {"ignore_unknown_options": True, "allow_extra_args": True}


def command(name: str) -> click.Command:
    if name in ("setup", "doctor"):
        return {"setup": _setup, "doctor": _doctor}[name]
    return click.Command(name, _ANY_ARGUMENTS, _refuse, help="Needs Linux. See setup.")


def state_home() -> Path:
    return own_state(os.environ, jupyter_data_dir())


def _show(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot carry every letter of a path.
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(text)


def _refuse() -> None:
    raise needs_linux()


@click.command("setup", context_settings=_ANY_ARGUMENTS)
def _setup() -> None:
    """Print the steps that give this folder sandboxed kernels in a Linux machine."""
    _show(gateway_steps.for_this_machine())
    raise SystemExit(1)  # No kernel can start yet, so a script must not go on.


@click.command("doctor", context_settings=_ANY_ARGUMENTS)
@click.option("--json", "as_json", is_flag=True, help="One object a line.")
@click.option("--report", is_flag=True, help="Also write a file for a bug report.")
def _doctor(as_json: bool, report: bool) -> None:
    """Print the same steps. To check the Linux machine, run this command there."""
    findings: list[tuple[str, Finding]] = [("machine", ("fail", gateway_steps.for_this_machine()))]
    for name, (status, text) in reported(findings, "") if report else findings:
        if as_json:
            click.echo(json.dumps({"check": name, "status": status, "text": text}))
        else:
            _show(f"{click.style(f'{status:<4}', fg='green' if status == 'ok' else 'red')}  {name:<9} {text}")
    raise SystemExit(1)
