"""A caller's settings, as the layer that a kernelspec would be, and how far one call may go beyond them."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from ..client.launch import describe, unasked
from ..client.settings import resolve, temporary_parent
from ..policy import PolicyError, places, show_duration, values
from ..policy.environment import is_passed_unasked
from ..policy.layers import check_layer
from ..protocol.launch import Claim, Order
from ..records import TEMPORARY_PREFIX, Record

_NO_GAP = 0.001  # The shortest that can be written.


def checked(settings: Mapping[str, Any], where: str, folder: Path | None = None) -> dict[str, Any]:
    """The settings that were given, with their paths made absolute from ``folder`` or else from here."""
    given = {name: value for name, value in settings.items() if value is not None}
    python = given.pop("python", None)
    folder = folder or Path.cwd()
    parsed = check_layer(given, where, folder, places.home_of(os.environ))
    paths = {name: parsed[name] for name in ("project", "mounts", "image") if name in parsed}
    return given | paths | ({"python": os.path.abspath(folder / python)} if python else {})


class Launch:
    """What holds for one start. Every file of the policy is read afresh."""

    state: Path
    order: Order
    claim: Claim

    def __init__(self, kernel_id: str, record: Record) -> None:
        environ, own = _environment(record), dict(record.settings)
        if not record.from_jupyter:
            own["project"] = record.folder
        folder = Path(record.folder)
        # Asking for everything leaves what the project's files and the administrator hold the caller to.
        everything = {name: value for name, value in own.items() if name != "python"}
        everything |= {"cell_timeout": "off", "task_gap": _NO_GAP, "memory": "off"}
        self._loosest = resolve(folder, traitlets=record.traitlets, kernelspec=everything, environ=environ)
        if "profile" not in own and not record.from_jupyter:
            # The default must not weaken a user's or an administrator's choice.
            own["profile"] = "hostile" if self._loosest.policy.profile == "hostile" else "agent"
        self.state, self.order, claim = describe(
            kernel_id,
            folder,
            environ,
            key=(record.key or "").encode(),
            signature_scheme="hmac-sha256",
            traitlets=record.traitlets,
            kernelspec=own,
            kernelspec_env=record.kernelspec_env,
        )
        self.claim = msgspec.structs.replace(claim, labels=record.labels, notebook=record.notebook)

    def timeout(self, wanted: float | str) -> tuple[float, str | None]:
        """The seconds that one call gets, with a note if they are fewer than it wanted."""
        try:
            seconds = values.duration(wanted)
        except PolicyError as error:
            raise PolicyError(f"timeout: {error}") from None
        most = self._loosest.policy.cell_timeout
        if most is None or seconds <= most:
            return seconds, None
        return most, (
            f"timeout: {show_duration(seconds)} goes beyond the cell_timeout of {show_duration(most)} from "
            f"the {self._loosest.origins['cell_timeout']}, which applies instead."
        )

    def check_new_task(self) -> None:
        if (gap := self._loosest.policy.task_gap) > _NO_GAP:
            raise PolicyError(
                f"A new task begins only after a pause of {show_duration(gap)}: task_gap is set by the "
                f"{self._loosest.origins['task_gap']}."
            )


def _environment(record: Record) -> dict[str, str]:
    """This process's, with the locale and the like that the kernel first had."""
    environ = {name: value for name, value in os.environ.items() if not is_passed_unasked(name)}
    own = {name: Template(value).safe_substitute(os.environ) for name, value in record.kernelspec_env.items()}
    return environ | own | record.variables


def new_record(settings: Mapping[str, Any], labels: dict[str, str]) -> Record:
    """This makes a temporary project, if the settings name none."""
    settings, temporary = {"python": sys.executable, **settings}, None
    if "project" not in settings:
        if settings.get("persist"):
            raise PolicyError("persist: a temporary project does not come back. Name a `project`.")
        settings["persist"] = False
        temporary = os.path.realpath(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=temporary_parent()))
    return Record(temporary or settings["project"], settings, unasked(os.environ), labels, temporary)
