"""The parent of the background processes. It keeps their latest output and their exit codes.

It is a process of its own, so that a busy kernel holds nothing up. The first ``spawn`` starts it, with this
source on standard input and its listening socket as the argument, so it imports nothing of ours.

Each connection carries one request and its answer, each a line of JSON. ``api/processes.py`` is the other
side. A request with ``wait`` is held for up to that many seconds, until what it asks for has happened.
"""

from __future__ import annotations

import base64
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_MAX_RUNS = 1 << 16  # Changes between the two streams in the output that is kept.
_MAX_READ, _MAX_UNREAD = 64, 512  # Processes that are remembered after their end, by whether it was seen.
_MAX_READERS = 1024  # Of one process. One that is forgotten reads from the beginning again.
_MAX_COMMAND = 1000  # Characters that a listing shows.
_BLOCK = 1 << 16
_PIPE = 1 << 20  # The most that a pipe holds.


class _Process:
    def __init__(self, request: Message) -> None:
        self.id, self.command = request["id"], request["command"][:_MAX_COMMAND]
        self.child = subprocess.Popen(
            request["argv"],
            cwd=request["cwd"],
            env=request["env"],
            umask=request["umask"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.stdin: Any = self.child.stdin
        self.pipes: dict[str, Any] = {"o": self.child.stdout, "e": self.child.stderr}
        for pipe in filter(None, (self.stdin, *self.pipes.values())):
            os.set_blocking(pipe.fileno(), False)
        self.exit_code: int | None = None
        self.end = 0  # How many bytes it has written in all.
        self.data, self._kept = bytearray(), request["max_output"]
        self.runs: deque[list[Any]] = deque()  # The stream and the length of each stretch of `data`.
        self.seen = False  # Whether a reader has had its last output.
        self.input = None if request["stdin"] is None else memoryview(base64.b64decode(request["stdin"]))
        self.sent: dict[str, int] = {}  # By reader. After a rewind this is behind the reader's own count.

    def feed(self) -> None:
        """Pass on the input that it was started with, and then its end."""
        assert self.input is not None
        try:
            self.input = self.input[self.stdin.write(self.input[:_PIPE]) or 0 :]
        except OSError:
            self.input = None
        if not self.input:
            self.close_stdin()

    def close_stdin(self) -> None:
        self.input = None
        self.stdin.close()

    def collect(self, stream: str) -> bool:
        data = self.pipes[stream].read(_BLOCK) if stream in self.pipes else None
        if data == b"":
            self.pipes.pop(stream).close()
        elif data:
            self.end += len(data)
            self.data += data
            if not self.runs or self.runs[-1][0] != stream:
                self.runs.append([stream, 0])
            self.runs[-1][1] += len(data)
            self._drop(max(len(self.data) - self._kept, self.runs[0][1] * (len(self.runs) > _MAX_RUNS)))
        return bool(data)

    def _drop(self, count: int) -> None:
        del self.data[:count]
        while count and count >= self.runs[0][1]:
            count -= self.runs.popleft()[1]
        if count:
            self.runs[0][1] -= count

    def latest(self, count: int) -> list[tuple[str, str]]:
        pieces: list[tuple[str, str]] = []
        end, first = len(self.data), max(0, len(self.data) - count)
        for stream, length in reversed(self.runs):
            if end <= first:
                break
            pieces.append((stream, base64.b64encode(self.data[max(first, end - length) : end]).decode()))
            end -= length
        return pieces[::-1]

    def reap(self) -> bool:
        """Whether it has just ended. The exit code is set only once all that it wrote can be read."""
        if self.exit_code is not None or self.child.poll() is None:
            return False
        for stream in list(self.pipes):
            for _ in range(_PIPE // _BLOCK + 1):
                if not self.collect(stream):
                    break
        self.close_stdin()
        self.exit_code = self.child.returncode
        return True

    def signal(self, number: int) -> None:
        """Signal its whole session. Once that is gone, its number may come to name another."""
        leader = self.child.pid
        if self.exit_code is not None and os.path.exists(f"/proc/{leader}"):
            return
        groups = set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) == leader:
                    groups.add(os.getpgid(pid))
        for group in groups | {leader}:
            with suppress(OSError):
                os.killpg(group, number)

    def state(self) -> Message:
        return {"id": self.id, "command": self.command, "pid": self.child.pid, "exit_code": self.exit_code}


class _Caller:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.received = bytearray()
        self.request: Message | None = None
        self.deadline = 0.0
        self.unsent: memoryview | None = None


class _Spawner:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._processes: dict[str, _Process] = {}
        self._ended: list[_Process] = []  # In the order of their ends.
        self._callers: list[_Caller] = []
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        listener.setblocking(False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        while True:
            ready = self._poll()
            for process in self._processes.values():
                for stream in [each for each, pipe in process.pipes.items() if pipe.fileno() in ready]:
                    process.collect(stream)
                if process.input is not None and process.stdin.fileno() in ready:
                    process.feed()
            if self._woken in ready:
                os.read(self._woken, _BLOCK)
                self._ended += [each for each in self._processes.values() if each.reap()]
            for caller in list(self._callers):
                try:
                    self._serve(caller, caller.connection.fileno() in ready)
                except BlockingIOError:
                    pass
                except Exception:  # No caller's fault may cost the others their processes.
                    self._callers.remove(caller)
                    caller.connection.close()
            if self._listener.fileno() in ready:
                with suppress(OSError):
                    self._callers.append(_Caller(self._listener.accept()[0]))

    def _poll(self) -> dict[int, int]:
        poller = select.poll()
        pipes = [pipe for process in self._processes.values() for pipe in process.pipes.values()]
        for source in (self._listener.fileno(), self._woken, *(pipe.fileno() for pipe in pipes)):
            poller.register(source, select.POLLIN)
        for each in self._processes.values():
            if each.input is not None:
                poller.register(each.stdin, select.POLLOUT)
        for caller in self._callers:
            poller.register(caller.connection, select.POLLIN if caller.unsent is None else select.POLLOUT)
            if caller.request and caller.request["op"] == "write":
                process = self._processes.get(caller.request["id"])
                if process and not process.stdin.closed:
                    poller.register(process.stdin, select.POLLOUT)
        waits = [max(0.0, each.deadline - time.monotonic()) for each in self._callers if each.request]
        return dict(poller.poll(min(waits) * 1000 + 1 if waits else None))

    def _serve(self, caller: _Caller, ready: bool) -> None:
        if ready and caller.unsent is None:
            if not (data := caller.connection.recv(_PIPE)):
                raise EOFError
            caller.received += data
            if data.endswith(b"\n"):
                caller.request = request = json.loads(caller.received)
                caller.deadline = time.monotonic() + request.get("wait", 0)
        if caller.request:
            try:
                act = getattr(self, "_on_" + caller.request["op"])
                if (value := act(caller.request, time.monotonic() < caller.deadline)) is None:
                    return
                answer = {"value": value}
            except OSError as error:
                answer = {"errno": error.errno or errno.EIO, "path": os.fsencode(error.filename or "").hex()}
            caller.request, caller.unsent = None, memoryview(json.dumps(answer).encode() + b"\n")
        if caller.unsent is not None:
            caller.unsent = caller.unsent[caller.connection.send(caller.unsent) :]
            if not caller.unsent:
                raise EOFError

    def _find(self, request: Message) -> _Process:
        if request["id"] not in self._processes:
            raise OSError(errno.ESRCH, "")
        return self._processes[request["id"]]

    # Each of these returns the answer, or None to be asked again. That is allowed only if it `may_wait`.

    def _on_spawn(self, request: Message, may_wait: bool) -> Message:
        for seen, most in ((True, _MAX_READ), (False, _MAX_UNREAD)):
            for process in [each for each in self._ended if each.seen == seen and not each.pipes][:-most]:
                self._ended.remove(process)
                del self._processes[process.id]
        self._processes[request["id"]] = process = _Process(request)
        return process.state()

    def _on_list(self, request: Message, may_wait: bool) -> list[Message]:
        return [each.state() for each in self._processes.values()]

    def _on_wait(self, request: Message, may_wait: bool) -> Message | None:
        process = self._find(request)
        if number := request.pop("signal", None):
            process.signal(number)
        return None if may_wait and process.exit_code is None else process.state()

    def _on_read(self, request: Message, may_wait: bool) -> Message | None:
        process, reader = self._find(request), request["reader"]
        wanted = process.end - min(request["from"], process.sent.get(reader, 0))
        if may_wait and not wanted and process.exit_code is None:
            return None
        process.sent.pop(reader, None)
        process.sent[reader] = process.end
        if len(process.sent) > _MAX_READERS:
            del process.sent[next(iter(process.sent))]
        process.seen = process.exit_code is not None
        dropped = max(0, wanted - len(process.data))
        return {**process.state(), "end": process.end, "dropped": dropped, "pieces": process.latest(wanted)}

    def _on_write(self, request: Message, may_wait: bool) -> int | None:
        """Returns how many bytes the process has not taken."""
        process = self._find(request)
        if "left" not in request:
            request["left"] = memoryview(base64.b64decode(request["data"]))
        if process.stdin.closed or process.input is not None:
            raise OSError(errno.EPIPE, "")
        request["left"] = request["left"][process.stdin.write(request["left"]) or 0 :]
        return None if may_wait and request["left"] else len(request["left"])

    def _on_close_stdin(self, request: Message, may_wait: bool) -> Message:
        process = self._find(request)
        if process.input is None:
            process.close_stdin()
        return process.state()


if __name__ == "__main__":
    _Spawner(socket.socket(fileno=int(sys.argv[-1]))).run()
