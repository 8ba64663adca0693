"""Watching and answering a sandbox's questions about unlisted hosts."""

from collections.abc import AsyncIterator
from pathlib import Path

from ..client.settings import add_allowed_host
from ..errors import SandboxError
from ..ipc import wardens
from ..protocol.control import AnswerQuestion, Choice, Question, WatchQuestions
from .sandboxes import RunningSandbox


async def watch(sandbox: RunningSandbox) -> AsyncIterator[list[Question]]:
    """Yield the open questions, now and at each change. While this runs, the sandbox has someone to ask.

    It raises SandboxError when the sandbox ends.
    """
    known = None
    while True:
        questions = (await wardens.ask(sandbox.address, WatchQuestions(known))).questions
        if (ids := [each.id for each in questions]) != known:
            known = ids
            yield questions


def answer(sandbox: RunningSandbox, question: str, choice: Choice) -> Path | None:
    """With ``always``, the rule also goes into the user's file, which is returned."""
    rule = wardens.call(sandbox.address, AnswerQuestion(question, choice)).rule
    try:
        return add_allowed_host(rule) if choice == "always" else None
    except (SandboxError, OSError) as error:
        raise SandboxError(f"{rule} is allowed for this kernel only. {error}") from error
