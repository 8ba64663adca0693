"""What the adapters share in running a command and reading how it ended."""

import asyncio
from collections.abc import Sequence

from ..api import AsyncSandbox, Result
from ..errors import SandboxError
from ..policy import Policy

TIMEOUTS = ("CellTimeout", "TaskTimeout")
# The ends that a command can cause, as by killing the kernel. An agent has no tool to restart with.
CRASHES = ("SandboxLost", "SandboxOutOfMemory")
RESTARTED = "[sandbox] The sandbox was restarted. Its files are kept, and its background processes are gone."
KILLED = 137  # The exit code that a shell reports for SIGKILL.


def through_shell(argv: Sequence[str]) -> list[str]:
    """The same command, with a shell's exit codes if it cannot start: 127 if it is missing, else 126."""
    return ["/bin/sh", "-c", 'exec "$@"', "sh", *argv]


def exit_status(code: int) -> int:
    """As a shell reports it, where the API gives a signal's number negated."""
    return 128 - code if code < 0 else code


def is_cut(result: Result) -> bool:
    """Whether ``max_output`` cut the output. The note stands in where the records are too many to hold."""
    logged = any(each["type"] == "limit" and each["limit"] == "max_output" for each in result.events)
    return logged or (result.events_cut and "[sandbox] Output past max_output" in result.stderr)


def policy_of(box: AsyncSandbox) -> Policy:
    return box._kernel.launch.claim.policy


async def recover(box: AsyncSandbox, lock: asyncio.Lock) -> str | None:
    """Restart the sandbox if it has crashed, and say so. Raises if it was ended on purpose or has expired."""
    async with lock:  # Calls that fail together must not each restart it.
        if not (error := (await box.run("pass")).error) or error.name in TIMEOUTS:
            return None
        if error.name not in CRASHES:
            raise SandboxError(error.value)
        await box.restart(keep_clocks=True)
        return f"[sandbox] {error.name}: {error.value}\n{RESTARTED}"


def shortened(box: AsyncSandbox, timeout: float | None) -> float | None:
    """A timeout that a model may have chosen, held to the sandbox's ``cell_timeout``."""
    limits = (timeout, policy_of(box).cell_timeout)
    return min(filter(None, limits), default=None)
