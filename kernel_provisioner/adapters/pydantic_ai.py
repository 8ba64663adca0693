"""A sandbox as the workspace of a Pydantic AI agent. Needs the extra ``pydantic-ai``.

The framework uses files while a command runs, and cells run one at a time. So each command is a background
process, which this module waits for and stops.
"""

import asyncio
import errno
import hashlib
import json
import os
import posixpath
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

import anyio
import msgspec
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from ..errors import needs_linux

if sys.platform != "linux":
    raise needs_linux()

from .. import records
from ..api import AsyncSandbox, calls
from ..api.asking import OnAsk
from ..api.listing import checked_labels
from ..api.processes import MAX_KEPT
from ..api.settings import checked
from ..client.state import state_home
from ..errors import Code, SandboxError
from ..system.paths import checked_name
from . import _commands as commands

__all__ = ["SandboxWorkspace", "SandboxWorkspaceBackend"]

PROVIDER = "jupyter-sandbox"
_LABEL = "pydantic-ai"
_STOPPING = 10.0  # Seconds that a cancelled call waits for its command to be killed.
_PathBytes = Annotated[bytes, msgspec.Meta(max_length=1 << 16)]


async def _run(
    box: AsyncSandbox, argv: list[str], env: Mapping[str, str] | None, timeout: float | None
) -> CommandResult:
    seconds = commands.shortened(box, timeout)
    room = min(commands.policy_of(box).max_output or MAX_KEPT, MAX_KEPT)
    starting = asyncio.create_task(box.spawn(argv, env=env, stdin=b"", max_output=room))
    code = None
    try:
        process = await asyncio.shield(starting)  # A cancelled start would leave a process that nobody knows.
        code = await process.wait(seconds)
    finally:
        if code is None:
            with anyio.move_on_after(_STOPPING, shield=True), suppress(SandboxError, OSError):
                await (await starting).kill()
    output = await process.read()
    if code is None:
        why = "" if seconds == timeout else ", which is the sandbox's cell_timeout"
        text = f"The command was stopped after {seconds:g} s{why}."
        raise WorkspaceTimeoutError(text, stdout=output.stdout, stderr=output.stderr)
    if output.dropped:
        text = f"The command printed more than max_output ({room:,} bytes). Only the end was kept."
        raise WorkspaceOutputLimitError(text, limit=room, stdout=output.stdout, stderr=output.stderr)
    notes = (await box.run("pass")).stderr if code else ""  # What was refused is told with the next cell.
    return CommandResult(
        exit_code=commands.exit_status(code), stdout=output.stdout, stderr=output.stderr + notes
    )


class SandboxWorkspaceBackend:
    """A workspace in ``box``, which stays the caller's to close.

    Without ``box``, the first operation makes a detached sandbox with ``settings``, or connects to the one
    that ``ref`` names, if that was made here with the same settings. It lasts until ``destroy`` or the end of
    its lifetime.
    """

    def __init__(
        self,
        box: AsyncSandbox | None = None,
        *,
        ref: WorkspaceRef | None = None,
        on_ask: OnAsk = None,
        **settings: Any,
    ) -> None:
        if box is not None and not isinstance(box, AsyncSandbox):
            raise TypeError(f"box must be an AsyncSandbox, not {type(box).__name__}.")
        if box and (ref or on_ask or settings):
            raise TypeError("box has its settings already, so it takes no other argument.")
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"ref must have the provider {PROVIDER!r}, not {ref.provider!r}.")
        self._labels = checked_labels(settings.pop("labels", None))
        self._settings = checked(settings, "SandboxWorkspace")
        described = json.dumps([self._settings, self._labels], sort_keys=True, default=str)
        self._labels[_LABEL] = hashlib.sha256(described.encode()).hexdigest()[:32]
        self._box, self._on_ask = box, on_ask
        self._id = box.id if box else ref.id if ref else None
        self._opening: asyncio.Task[AsyncSandbox] | None = None
        self._recovering = asyncio.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return WorkspaceRef(provider=PROVIDER, id=self._id) if self._id else None

    async def sandbox(self) -> AsyncSandbox:
        """The sandbox itself, for its diff, checkpoints and the rest of the API."""
        if self._box:
            return self._box
        if not self._opening or (self._opening.done() and self._opening.exception()):
            self._opening = asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> AsyncSandbox:
        if self._id:
            # A ref can come from a message history, which must not reach a sandbox with other rights.
            record = records.read(state_home(), checked_name(self._id))
            if not record or record.labels != self._labels:
                raise SandboxError(
                    f"Sandbox {self._id} has ended, or has other settings.", code=Code.NOT_FOUND
                )
            return await AsyncSandbox.connect(self._id, on_ask=self._on_ask)
        box = await AsyncSandbox(labels=self._labels, on_ask=self._on_ask, **self._settings).start()
        try:
            await box.detach()
        except BaseException:
            await box.close()
            raise
        self._id = box.id
        return box

    async def _disconnect(self) -> None:
        """Free this process's connections. The next operation connects again, on any event loop."""
        if (opening := self._opening) and opening.done() and not opening.exception():
            self._opening = None
            with suppress(SandboxError):
                async with opening.result() as box:
                    await box.detach()

    async def destroy(self) -> None:
        """End the sandbox, with its temporary project."""
        try:
            if self._id or self._opening:
                await (await self.sandbox()).close()
        except SandboxError as error:
            if error.code != Code.NOT_FOUND:
                raise

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[AsyncSandbox]:
        """Gives the sandbox's failures the framework's types."""
        try:
            box = await self.sandbox()
            try:
                yield box
            except SandboxError as error:
                raise WorkspaceError(await commands.recover(box, self._recovering) or str(error)) from error
        except SandboxError as error:
            raise WorkspaceUnavailableError(str(error)) from error

    async def working_dir(self) -> str:
        async with self._use() as box:
            return box._kernel.launch.claim.cwd

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """A model may choose ``timeout``, so it can only shorten ``cell_timeout``."""
        if isinstance(command, str) != shell:
            raise TypeError("command must be a string with shell=True, and a list of arguments without.")
        validate_timeout(timeout)
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else commands.through_shell(command)
        async with self._use() as box:
            return await _run(box, argv, env, timeout)

    async def read_bytes(self, path: str) -> bytes:
        async with self._use() as box:
            return await box.read_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._use() as box:
            await box.write_file(path, data)

    async def move(self, src: str, dst: str) -> None:
        """Without this, the framework would copy the bytes and lose the modes."""
        await self.make_dir(posixpath.dirname(dst))
        if (result := await self.run(["mv", "-fT", "--", src, dst])).exit_code:
            raise OSError(result.stderr)

    async def _on_path(self, name: str, path: str, kind: Any = None) -> Any:
        """Call a function of ``guest/kernel/calls.py``, whose answer must be of that ``kind``."""
        async with self._use() as box:
            return await box._file_call(lambda answer, path: calls.value(answer, kind, path), name, path)

    async def stat(self, path: str) -> FileEntry:
        is_dir, size = await self._on_path("stat_path", path, tuple[bool, int | None])
        return FileEntry(name=posixpath.basename(path), path=path, is_dir=is_dir, size=size)

    async def exists(self, path: str) -> bool:
        try:
            return bool(await self.stat(path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return False
            raise

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._use() as box:
            found = await box.list_files(path)
        entries = []
        for each in found:
            size, inside = each.size if each.kind == "file" else None, posixpath.join(path, each.name)
            entries.append(FileEntry(name=each.name, path=inside, is_dir=each.kind == "folder", size=size))
            if each.kind == "link":
                with suppress(OSError):
                    entries[-1] = await self.stat(inside)
        return entries

    async def realpath(self, path: str) -> str:
        return os.fsdecode(await self._on_path("real_path", path, _PathBytes))

    async def make_dir(self, path: str) -> None:
        await self._on_path("make_folder", path)

    async def remove(self, path: str) -> None:
        folder, name = posixpath.split(path := posixpath.normpath(path))
        if PurePosixPath(await self.working_dir()).is_relative_to(
            PurePosixPath(await self.realpath(folder), name)
        ):
            raise ValueError(f"path is the working directory or holds it: {path}")
        await self._on_path("remove", path)


@dataclass(init=False)
class SandboxWorkspace(AbstractCapability[Any]):
    """Gives each conversation a detached sandbox with these settings. Its message history finds it again."""

    settings: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        """A wrong setting raises here and not in a run, and relative paths start at today's folder."""
        self.settings = settings | SandboxWorkspaceBackend(None, ref=None, **settings)._settings

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> SandboxWorkspaceBackend | None:
        if ref and ref.provider != PROVIDER:
            return None
        return SandboxWorkspaceBackend(ref=ref, **self.settings)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            return await handler()
        finally:
            if isinstance(backend := ctx.workspace.backend, SandboxWorkspaceBackend):
                with anyio.move_on_after(_STOPPING, shield=True):
                    await backend._disconnect()
