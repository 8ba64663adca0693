"""Calls a function when a descriptor is ready."""

from __future__ import annotations

import os
import select
import sys
import time
from collections.abc import Callable

READ = select.EPOLLIN
WRITE = select.EPOLLOUT

_PAUSE = 0.05  # Seconds to wait after a callback fails, so that a lack of descriptors causes no busy loop.


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], None]]] = {}
        self._stopping, self._stop = os.pipe()
        self._epoll.register(self._stopping, READ)

    def watch(self, fd: int, events: int, callback: Callable[[], None]) -> None:
        """Replace what is awaited on ``fd``. A callback may be called with nothing to do."""
        if not events:
            self.forget(fd)
            return
        if fd not in self._watched:
            self._epoll.register(fd, events)
        elif self._watched[fd][0] != events:
            self._epoll.modify(fd, events)
        self._watched[fd] = events, callback

    def forget(self, fd: int) -> None:
        if self._watched.pop(fd, None):
            self._epoll.unregister(fd)

    def run(self) -> None:
        """Serve until another thread calls ``stop``."""
        while self._stopping not in self.step():
            pass
        os.read(self._stopping, 1)

    def step(self, timeout: float | None = None) -> list[int]:
        ready = [fd for fd, _ in self._epoll.poll(timeout)]
        for fd in ready:
            try:
                if fd in self._watched:
                    self._watched[fd][1]()
            except BlockingIOError:
                pass
            except Exception:
                sys.excepthook(*sys.exc_info())
                time.sleep(_PAUSE)
        return ready

    def stop(self) -> None:
        os.write(self._stop, b".")

    def close(self) -> None:
        self._watched.clear()
        self._epoll.close()
        os.close(self._stopping)
        os.close(self._stop)
