"""The sandbox type ``jupyter-sandbox``, which Inspect finds by an entry point. Needs ``inspect-ai``."""

import asyncio
import errno
import os
import sys
import tomllib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from ..api import AsyncSandbox
from ..errors import SandboxError, require_linux

if sys.platform == "linux":  # Inspect loads this module for every evaluation, on any system.
    from ..api.settings import checked
    from ..policy.values import show_size
    from . import _commands as commands

__all__ = ["JupyterSandboxEnvironment", "SandboxSettings"]

_NOT_EXECUTABLE = 126  # A shell's exit code for a program that it found and could not start.


class SandboxSettings(BaseModel, extra="allow", frozen=True):
    """The keywords of ``Sandbox``, as the ``config`` of a ``SandboxEnvironmentSpec``."""

    def __init__(self, **settings: Any) -> None:
        require_linux()
        checked(settings, "SandboxSettings")
        super().__init__(**settings)

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and a setting can be a list."""
        return hash(frozenset(self.model_dump()))


def _settings(config: SandboxEnvironmentConfigType | None) -> dict[str, Any]:
    require_linux()
    if config is None or isinstance(config, SandboxSettings):
        return config.model_dump() if config else {}
    if isinstance(config, str) and config.endswith(".toml"):
        return checked(tomllib.loads(Path(config).read_text()), config, Path(config).absolute().parent)
    raise ValueError(
        f"config must be SandboxSettings or the path of a .toml file of settings, not {config!r}."
    )


@sandboxenv(name="jupyter-sandbox")
class JupyterSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox. ``box`` is its ``AsyncSandbox``, for a scorer that wants the diff or the id."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._recovering = asyncio.Lock()
        self._names: list[str] = []

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandboxSettings.model_construct(**config)  # A log must open where its settings do not apply.

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await AsyncSandbox(**_settings(config)).start())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for each in environments.values():
                await each.as_type(JupyterSandboxEnvironment).box.close()

    @asynccontextmanager
    async def _acting_as(self, user: str | None) -> AsyncIterator[None]:
        """Refuses any user but the sandbox's one, and gives the sandbox's failures Inspect's type."""
        try:
            if user is not None:
                self._names = self._names or (await self.box.shell("id -u; id -un")).stdout.split()
                if user not in self._names:
                    raise SandboxUserUnsupportedError(
                        f"The sandbox has one ordinary user, who is not {user!r}."
                    )
            yield
        except SandboxError as error:
            raise SandboxUnavailableError(str(error)) from error

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """The task's author chooses ``timeout``, so it stands in for ``cell_timeout``."""
        async with self._acting_as(user):
            argv = commands.through_shell(cmd)
            result = await self.box.shell(argv, cwd=cwd, env=env, stdin=input, timeout=timeout or None)
            if (error := result.error) and error.name in commands.TIMEOUTS:
                raise SandboxTimeoutError(error.value, result.stdout + result.stderr, reason="command")
            if error:
                restarted = await commands.recover(self.box, self._recovering)
                code = commands.KILLED if error.name in commands.CRASHES else 1
                return ExecResult(False, code, result.stdout, result.stderr + (restarted or error.traceback))
        if commands.is_cut(result):
            limit = commands.policy_of(self.box).max_output
            raise OutputLimitExceededError(f"{show_size(limit)} (max_output)", result.stdout)
        if max(len(result.stdout), len(result.stderr)) > (
            limit := SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        ):
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout[:limit]
            )
        code = commands.exit_status(result.exit_code or 0)
        if code == _NOT_EXECUTABLE and f"{cmd[0]}: Permission denied" in result.stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(code == 0, code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        async with self._acting_as(user):
            await self.box.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            async with self._acting_as(user):
                data = await self.box.read_file(file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from None
            raise
        return data.decode() if text else data
