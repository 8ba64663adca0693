"""Turns a notebook's folder and the layers of settings into an order and a claim."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import SandboxError
from ..policy import check_ceiling, find_project
from ..policy.environment import is_passed_unasked
from ..protocol.launch import MAX_ARGUMENT, MAX_ARGUMENTS, Claim, Order
from ..system.logs import DEBUG_VARIABLE
from ..system.paths import checked_name
from .settings import resolve
from .state import state_home


def describe(
    kernel_id: str,
    folder: Path,
    environ: Mapping[str, str],
    *,
    key: bytes,
    signature_scheme: str,
    traitlets: Mapping[str, Any] = {},
    kernelspec: Mapping[str, Any] = {},
    kernelspec_env: Mapping[str, str] = {},
    arguments: Sequence[str] = (),
) -> tuple[Path, Order, Claim]:
    """The state directory, order and claim for one start. It reads every policy file, and may block."""
    settings = dict(kernelspec)
    python = str(settings.pop("python", None) or sys.executable)
    resolved = resolve(folder, traitlets=traitlets, kernelspec=settings, environ=environ)
    policy = resolved.policy
    if kernelspec_env:
        check_ceiling(resolved.ceilings, "env", list(kernelspec_env))
        policy = replace(policy, env=dict.fromkeys(kernelspec_env) | policy.env)
    state = state_home(environ)
    order = Order.of(policy, python, environ, resolved.memory_is_default)
    origin = resolved.origins["mounts"]
    where = f"{origin.file or f'The {origin.layer}'}: "
    project = find_project(folder, policy, home=Path(order.home), state=state, environ=environ, where=where)
    claim = Claim(
        id=checked_name(kernel_id),
        policy=policy,
        ceilings=resolved.ceilings,
        project=str(project.root) if project.root else None,
        cwd=str(project.cwd),
        notebook=environ.get("JPY_SESSION_NAME"),
        environ=dict(environ),
        umask=_umask(),
        key=key.decode("latin-1"),
        signature_scheme=signature_scheme,
        place=_place(project.root) if project.root else None,
        notes=[note for note in (project.note, *resolved.notes) if note],
        spellings=resolved.spellings,
        remedies=resolved.remedies,
        debug=bool(environ.get(DEBUG_VARIABLE)),
        arguments=_for_ipykernel(arguments),
    )
    return state, order, claim


def _for_ipykernel(arguments: Sequence[str]) -> list[str]:
    """Any argument costs a cold start. So the one that nbclient adds, and that holds anyway, is left out."""
    kept = [str(each) for each in arguments if each != "--HistoryManager.hist_file=:memory:"]
    if len(kept) > MAX_ARGUMENTS or any(len(each) > MAX_ARGUMENT for each in kept):
        raise SandboxError(
            f"extra_arguments can have {MAX_ARGUMENTS} arguments of {MAX_ARGUMENT} characters each. "
            "Put the rest in a file in the project, and name it with --config."
        )
    return kept


def unasked(environ: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that a kernel's record keeps, because a checkpoint depends on it."""
    return {name: value for name, value in environ.items() if is_passed_unasked(name)}


def _place(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _umask() -> int:
    """os.umask cannot read the mask without changing it, and other threads may be making files."""
    status = Path("/proc/self/status").read_text().partition("Umask:")[2].split()
    return int(status[0], 8) if status else 0o022


def working_folder(given: str | os.PathLike[str] | None) -> Path:
    try:
        return Path(given or ".").resolve(strict=True)
    except OSError as error:
        raise SandboxError(f"The notebook's folder cannot be opened: {error}.") from error
