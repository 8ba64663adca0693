"""The guard of a share that the guest may only read."""

import os
from typing import NoReturn

from .guard import Guard, Refusal


class ReadOnlyGuard(Guard):
    def __init__(self, rule: str) -> None:
        self._rule = rule

    def _refuse(self) -> NoReturn:
        raise Refusal(self._rule, "is read-only in the sandbox")

    def create(self, path: str, kind: int) -> None:
        self._refuse()

    def symlink(self, path: str, target: str) -> None:
        self._refuse()

    def link(self, old: str, new: str, status: os.stat_result) -> None:
        self._refuse()

    def remove(self, path: str, status: os.stat_result) -> None:
        self._refuse()

    def rename(self, old: str, new: str, status: os.stat_result, replaced: os.stat_result | None) -> None:
        self._refuse()

    def alter(self, path: str, status: os.stat_result) -> None:
        self._refuse()

    def write(self, path: str, status: os.stat_result, offset: int, data: memoryview | None) -> None:
        self._refuse()
