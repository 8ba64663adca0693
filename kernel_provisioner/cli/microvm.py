"""The microVM's part in ``setup`` and ``doctor``."""

from pathlib import Path

import click

from ..backends.firecracker import has_balloon, known_obstacle, kvm_obstacle, lower_default, run_trial
from ..errors import SandboxError
from ..policy import Policy, show_size
from ..runtimes.download import Progress
from ..runtimes.firecracker import find_runtime, install_runtime, remedy, versions_of
from ..runtimes.firecracker_versions import advisories, show


def get_runtime(state: Path, own: dict[str, Path], required: bool, progress: Progress | None) -> None:
    """Install Firecracker where it may be of use. Unless it is ``required``, a failure is only told."""
    if not own and not required and (obstacle := kvm_obstacle()):
        return click.echo(f"No microVMs: {obstacle}")
    try:
        runtime = install_runtime(state, progress=progress, **own)
    except SandboxError as error:
        if own or required:
            raise
        return click.echo(f"No microVMs: {error}")
    click.echo(f"Firecracker: {runtime.firecracker}")


def try_boot(state: Path) -> None:
    """Run the trial, if there is something to try and no verdict yet."""
    if not known_obstacle(state)[0]:
        click.echo("Booting a trial microVM")
        if obstacle := run_trial(state):
            click.echo(f"No microVMs: {obstacle}")


def examine(state: Path) -> tuple[bool, str]:
    """Whether microVMs work without a shortcoming, by a new trial, and what to tell the user."""
    if obstacle := run_trial(state, again=True):
        return False, f"Kernels cannot have a microVM. {obstacle}"
    runtime = find_runtime(state)
    versions, lacks = versions_of(runtime), []
    text = f"A microVM booted, with {runtime.firecracker} ({show(versions.firecracker)})."
    if has_balloon(state):
        how = "free-page reporting" if versions.reports_free_pages else "a balloon"
        text += f" It gives freed memory back by {how}."
    else:
        lacks.append("It cannot give freed memory back: its guest kernel lacks the driver virtio_balloon.")
    if known := advisories(versions):
        lacks.append(
            f"This release has published flaws, in parts that are not used here: {', '.join(known)}."
        )
    if lower := lower_default(Policy().memory):
        text += f" Unless `memory` is set, it has {show_size(lower)}."
    return not lacks, "\n".join([text, *lacks, remedy(runtime.firecracker.parent)] if lacks else [text])
