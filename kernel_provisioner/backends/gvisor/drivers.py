"""Which of the installed runscs serves NVIDIA's driver.

The driver's interface changes from version to version, so nvproxy has a definition of each that it knows. A
runsc *lists* the versions that it is tested with. Current ones define a few more, which they do not list and
use only with ``UNLISTED_FLAG``. Any other driver runs only under the definition of another version.
"""

from pathlib import Path
from typing import NamedTuple

from ...errors import SandboxError
from ...runtimes import runsc as runtimes
from .releases import known_flags

UNLISTED_FLAG = "--nvproxy-allow-unsupported-driver"
_SETTING = 'unlisted_gpu_driver = "allow"'
_NEWER = "`jupyter sandbox setup`, which looks for a gVisor that lists it"


class Match(NamedTuple):
    runsc: Path
    versions: tuple[str, ...]  # The definitions to try, best first.
    caveat: str | None = None  # Only for a driver that is not listed.


def match(state: Path, driver: str, allow_unlisted: bool) -> Match:
    """A runsc that lists ``driver``, or else, if that is allowed, the newest that can do without."""
    wanted, lists = runtimes.driver_numbers(driver), {}
    for runsc in runtimes.installed(state):
        lists[runsc] = runtimes.listed_drivers(runsc)
        if wanted in lists[runsc]:
            return Match(runsc, (lists[runsc][wanted],))
    if not lists:
        runtimes.working_release(runtimes.find_runsc(state))  # One of these raises the reason.
    newest = sorted(lists, key=runtimes.recency, reverse=True)
    refusal = (
        f"NVIDIA's driver is {driver}, and {newest[0]} supports only these: "
        f"{', '.join(lists[newest[0]].values()) or 'none'}."
    )
    if not allow_unlisted:
        raise SandboxError(f"{refusal} Install one of them, or run {_NEWER}, or set {_SETTING} (weaker).")
    for runsc in newest:
        if known_flags(str(runsc), ["flags"], UNLISTED_FLAG):
            break
    else:
        raise SandboxError(
            f"{refusal} It is too old for {_SETTING}, because it has no {UNLISTED_FLAG}. Get a newer one "
            "with `jupyter sandbox setup --runsc-source release`."
        )
    # Structures differ between major versions, so another's definition could give wrong results.
    alike = [each for each in lists[runsc] if each[0] == wanted[0]]
    nearest = [each for each in alike if each < wanted][-1:] or alike[:1]
    caveat = (
        f"gVisor is not tested with NVIDIA's driver {driver}, so its checks of the calls that reach that "
        "driver may be wrong."
    )
    return Match(runsc, (driver, *(lists[runsc][each] for each in nearest)), caveat)
