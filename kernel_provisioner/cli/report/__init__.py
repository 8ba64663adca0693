"""``doctor --report``: one file that says how sandboxes fare on this machine, fit for a public bug report.

The *essentials* are the main promises of tests/contract, tried with nothing but the installed package.

Invariants:

- The file holds numbers, words of our own, and messages that have passed ``public_text.PublicText``.
- It is written again after each step, so it is of use even if a step hangs the machine.
- It replaces no other file.
- This module, ``machine`` and ``public_text`` load on any system.
"""

import json
import os
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ...errors import SandboxError
from . import machine
from .public_text import PublicText, explain
from .steps import Finding, Step

_FORMAT = 1
_NAME = "jupyter-sandbox-report"


def reported(findings: Iterable[tuple[str, Finding]], kernel: str) -> Iterator[tuple[str, Finding]]:
    """Pass on ``doctor``'s findings and then the report's own, and write them all to a new file."""
    public = PublicText()
    steps: list[dict[str, Any]] = []
    report = {"format": _FORMAT, "finished": False, "machine": machine.facts(), "steps": steps}
    path, file = _create()
    # These end it as an interrupt does, so that it cleans up. Under nohup a hang-up stays ignored.
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    caught = [each for each in endings if signal.getsignal(each) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, signal.default_int_handler)
    try:
        with file, closing(_steps(findings, kernel)) as work:
            _write(file, report)
            for step in work:
                text = "" if _may_quote_settings(step, steps) else public(step.text)
                steps.append(step._asdict() | {"text": text})
                _write(file, report)
                yield step.shown()
            _write(file, report | {"finished": True})
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
    yield "report", ("ok", f"Wrote {path}. It holds no name, path or address of yours.")


def _may_quote_settings(step: Step, earlier: list[dict[str, Any]]) -> bool:
    """The user's settings may consist of plain words, which no filter can tell from ours."""
    if step.part != "doctor":
        return False
    if step.check == "gpu":  # It reads them too, and repeats their mistake.
        return any((each["check"], each["status"]) == ("policy", "fail") for each in earlier)
    return step.check == "policy" or (step.check, step.status) == ("sandbox", "fail")


def _steps(findings: Iterable[tuple[str, Finding]], kernel: str) -> Generator[Step, None, None]:
    try:
        for name, (status, text) in findings:
            yield Step("doctor", name, status, text)
    except Exception as error:
        yield Step("doctor", "doctor", "fail", explain(error))
    if sys.platform == "linux":
        try:
            from .backends import try_each

            yield from try_each(kernel)
        except Exception as error:
            yield Step("doctor", "backends", "fail", explain(error))


def _create() -> tuple[Path, TextIO]:
    for number in count(1):
        path = Path(f"{_NAME}{f'-{number}' if number > 1 else ''}.json")
        try:
            return path, open(path, "x", encoding="utf-8")
        except FileExistsError:
            continue
        except OSError as error:
            raise SandboxError(f"Cannot write {path} here: {error.strerror}. Go to another folder.") from None
    raise AssertionError


def _write(file: TextIO, report: dict[str, Any]) -> None:
    file.seek(0)
    file.write(json.dumps(report, indent=1) + "\n")
    file.truncate()
    file.flush()
    os.fsync(file.fileno())
