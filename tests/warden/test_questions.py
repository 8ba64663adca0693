"""Who is asked, how often and for how long, with the test as the gate and as the front end."""

import asyncio
from itertools import count
from types import SimpleNamespace

import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates.channels.requests import Request
from kernel_provisioner.gates.network.asking import Asking
from kernel_provisioner.gates.network.rules import Denied, Destination, Rules
from kernel_provisioner.policy import Policy
from kernel_provisioner.policy.hosts import normalise
from kernel_provisioner.protocol.control import AnswerQuestion, WatchQuestions
from kernel_provisioner.protocol.gates import Held, NoLongerHeld
from kernel_provisioner.warden import questions
from kernel_provisioner.warden.clocks import MAX_ASKING, Clocks


class Warden:
    def __init__(self):
        self.settled, self.records, self._numbers = asyncio.Queue(), [], count(1)
        self.recorder = SimpleNamespace(cell=1, record=lambda _, fields: self.records.append(fields))
        gate = SimpleNamespace(request=self.settled.put_nowait)
        self.questions = questions.Questions(lambda: gate, self.recorder)

    def hold(self, host):
        self.questions.hear(Held(next(self._numbers), host, 443, host, None))

    async def watch(self):
        return (await self.questions.watch(WatchQuestions(None))).questions


def test_a_flood_of_names_gives_ten_questions_and_a_denial_lasts_for_its_cell():
    async def main():
        warden = Warden()
        await warden.watch()
        for number in range(100):
            warden.hold(f"{number % 50}.example.org")
        for question in await warden.watch():
            await warden.questions.answer(AnswerQuestion(question.id, "deny"), None)
        for host in ("0.example.org", "new.example.org"):
            warden.hold(host)
        assert [each["action"] for each in warden.records] == ["ask"] * 10 + ["deny"] * 10
        assert warden.settled.qsize() == 80 + 10 + 2 and not await warden.watch()
        with pytest.raises(SandboxError, match="not waiting"):
            await warden.questions.answer(AnswerQuestion(question.id, "once"), None)
        warden.recorder.cell = 2
        warden.hold("0.example.org")
        assert [each.cell for each in await warden.watch()] == [2]
        warden.questions.hear(NoLongerHeld(103))
        assert not await warden.watch() and not warden.questions.waiting_cells

    asyncio.run(main())


def test_without_an_answer_it_is_denied(monkeypatch):
    monkeypatch.setattr(questions, "PATIENCE", 0.05)

    async def main():
        warden = Warden()
        warden.hold("a.example.org")
        assert "nobody to ask" in warden.settled.get_nowait().refusal
        warden.questions.expect_watcher()
        warden.hold("b.example.org")
        assert "nobody to ask" in (await warden.settled.get()).refusal
        warden.hold("c.example.org")
        await warden.watch()
        assert "nobody answered" in (await warden.settled.get()).refusal
        assert [each.get("answer") for each in warden.records] == [None, "nobody", None, "timeout"]
        warden.hold("d.example.org")
        warden.questions.close()
        warden.hold("e.example.org")
        assert [warden.settled.get_nowait().refusal for _ in "de"] == ["the kernel is shutting down"] * 2

    asyncio.run(main())


@pytest.mark.parametrize("address", ["169.254.169.254", "fd00:ec2::254", "169.254.1.1", "198.19.0.7"])
def test_nobody_is_asked_about_a_metadata_or_reserved_address(address):
    asking = Asking(None)  # With no link, a question would fail in another way.
    asking.is_on = True
    with pytest.raises(Denied):
        asyncio.run(asking.hold(1, Rules(), Destination(normalise(address), 80), Denied("unlisted")))


@pytest.mark.parametrize(
    ("asking", "cores", "stopped_at"), [({1}, 0, MAX_ASKING + 10), ({1}, 1, 13), ({7}, 0, 10)]
)
def test_a_cell_s_clock_stops_only_while_it_really_waits_and_not_for_ever(asking, cores, stopped_at):
    clocks = Clocks(Policy(cell_timeout=10), 1, 0.0, 0.0)
    message = SimpleNamespace(type="execute_request", header={}, content={"code": "x"}, id="1")
    cell = Request("shell", b"", message, cell=1, busy=True)
    for now in count(1):
        if clocks.advance(now, [cell], asking):
            break
        clocks.charge(now, now * cores)
    assert now == stopped_at
