"""The functions behind the Python API's shell and file methods. Each call runs as a cell.

They have the kernel's view and the kernel's rights, so the gates judge and log them as they do any code.
The answer is JSON in a ``page`` payload of the cell's reply, where it does not mix with the cell's output.
"""

from __future__ import annotations

import base64
import codecs
import errno
import functools
import json
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import background, commands, foreground, transfer

_BLOCK = 1 << 16
_PIPE = 1 << 20  # The most that a pipe holds, and so the most that a command can have left in one.
_POLL_INTERVAL = 0.02  # Seconds between checks of whether a command has exited.
_NAME_THE_PATH = ("shell", "spawn", "upload", "download")  # Their errors may be about one of several paths.


def _ipython() -> Any:
    return sys.modules["IPython"].get_ipython()


def _returns_payload(call: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(call)
    def answer(*arguments: Any) -> None:
        try:
            found = {"value": call(*arguments)}
        except OSError as error:
            found = {"errno": error.errno or errno.EIO}
            if call.__name__ in _NAME_THE_PATH and isinstance(error.filename, str):
                found["path"] = os.fsencode(error.filename).hex()
        page = {"source": "page", "start": 0, "data": {"text/plain": json.dumps(found)}}
        _ipython().payload_manager.write_payload(page)

    return answer


def _request() -> Any:
    return _ipython().kernel.get_parent()


def _given() -> tuple[dict[str, str], memoryview | None]:
    """A command's variables and input. They are the request's buffers, and so stay out of the audit log."""
    variables, data = [*_request().get("buffers", ()), None, None][:2]
    return json.loads(bytes(variables)) if variables else {}, None if data is None else memoryview(data)


def _stream() -> socket.socket:
    with commands.listen(_request()["header"]["msg_id"]) as listener:
        return commands.accept(listener)


@_returns_payload
def read_file(path: str, limit: int) -> str:
    with open(path, "rb", opener=transfer.open_regular) as file:
        if os.fstat(file.fileno()).st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise OSError(errno.EFBIG, path)
    return base64.b64encode(data).decode()


@_returns_payload
def write_file(path: str) -> None:
    """The contents are the request's buffer, which keeps them out of the audit log."""
    (data,) = _request()["buffers"]
    if not os.path.lexists(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    with open(path, "wb", opener=transfer.open_regular) as file:
        file.write(data)


@_returns_payload
def list_files(path: str, limit: int) -> list[tuple[str, str, int]]:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    found: list[tuple[str, str, int]] = []
    with os.scandir(path) as entries:
        for entry in entries:
            if len(found) == limit:
                raise OSError(errno.E2BIG, path)
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                kind = kinds.get(stat.S_IFMT(status.st_mode), "special")
                found.append((os.fsencode(entry.name).hex(), kind, status.st_size if kind == "file" else 0))
    return found


@_returns_payload
def stat_path(path: str) -> tuple[bool, int | None]:
    """Whether it leads to a folder, and the size if it leads to a file."""
    status = os.stat(path)
    return stat.S_ISDIR(status.st_mode), status.st_size if stat.S_ISREG(status.st_mode) else None


@_returns_payload
def real_path(path: str) -> str:
    return base64.b64encode(os.fsencode(os.path.realpath(path))).decode()


@_returns_payload
def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)


@_returns_payload
def remove(path: str) -> None:
    (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


@_returns_payload
def upload(path: str) -> None:
    with _stream() as connection:
        transfer.receive(connection, path)


@_returns_payload
def download(path: str, folders: bool, limit: int) -> None:
    with _stream() as connection:
        transfer.send(connection, path, folders, limit)


@_returns_payload
def spawn(command: str | list[str], folder: str, id: str, max_output: int) -> dict[str, Any]:
    return background.spawn(command, folder, id, max_output, *_given())


@_returns_payload
def run(argv: list[str], layout: list[str], size: list[int]) -> dict[str, Any]:
    # This kernel runs no other cell, so it has nothing to save when it is asked to exit.
    _ipython().kernel.do_shutdown = lambda restart: os._exit(0)
    return foreground.run(_request()["header"]["msg_id"], argv, layout, size, _given()[0])


@_returns_payload
def shell(command: str | list[str], folder: str) -> int:
    variables, data = _given()
    process = subprocess.Popen(
        commands.argv(command),
        cwd=folder,
        env=commands.environment({"PWD": folder, **variables}),
        stdin=subprocess.DEVNULL if data is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # So that `kill 0` does not reach the kernel.
    )
    try:
        if data is not None:
            threading.Thread(target=_feed, args=(process.stdin, data), daemon=True).start()
        _copy_output(process)
        return process.wait()
    except BaseException:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        raise


def _feed(pipe: Any, data: memoryview) -> None:
    with suppress(BrokenPipeError), pipe:
        while data:
            data = data[pipe.write(data[:_PIPE]) :]


def _copy_output(process: subprocess.Popen[bytes]) -> None:
    """Copy output until the command exits. Its background processes may keep the pipes open for longer."""
    decoder = codecs.getincrementaldecoder("utf-8")
    pipes: dict[Any, Any] = {
        process.stdout: (sys.stdout, decoder("replace")),
        process.stderr: (sys.stderr, decoder("replace")),
    }

    def copy(timeout: float) -> bool:
        poller = select.poll()
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        ready = dict(poller.poll(timeout * 1000))
        for pipe in [pipe for pipe in pipes if pipe.fileno() in ready]:
            (stream, text), data = pipes[pipe], pipe.read(_BLOCK)
            stream.write(text.decode(data, final=not data))
            stream.flush()
            if not data:
                del pipes[pipe]
                pipe.close()
        return bool(ready)

    while pipes and process.poll() is None:
        copy(_POLL_INTERVAL)
    for _ in range(_PIPE // _BLOCK + 1):
        if not copy(0):
            break
    for pipe in pipes:
        threading.Thread(target=_discard, args=(pipe,), daemon=True).start()


def _discard(pipe: Any) -> None:
    with pipe:
        while pipe.read(_BLOCK):
            pass
