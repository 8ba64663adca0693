"""Holds a connection to an unlisted host while a person decides. Nothing is looked up meanwhile."""

import asyncio
from typing import Any

from ...ipc.link import Link
from ...policy.hosts import Host, HostRule, parse_rule, reserved_kind
from ...protocol.gates import Held, NoLongerHeld, Settle, ToNetworkGate
from .rules import DEFAULT, Denied, Destination, Rules, could_be_meant

ASK = "ask"  # The `rule` of a lookup that is answered only so that its connection can be asked about.


class AllowedOnce(Rules):
    """The rules of one connection: the sandbox's, as they change, and one more."""

    def __init__(self, rules: Rules, rule: HostRule) -> None:
        self._rules, self._rule = rules, rule

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rules, name)

    def _in_force(self) -> list[HostRule]:
        return [*super()._in_force(), self._rule]


class Asking:
    def __init__(self, link: Link[ToNetworkGate]) -> None:
        self.is_on = False
        self._link = link
        self._held: dict[int, tuple[Destination, asyncio.Future[Settle | None]]] = {}

    def lookup(self, rules: Rules, host: Host) -> str:
        """As ``Rules.lookup``. A made-up address costs nothing, and only the connection tells the port."""
        try:
            return rules.lookup(host)
        except Denied as denial:
            if self._may_ask(rules, host, denial):
                return ASK
            raise

    def _may_ask(self, rules: Rules, host: Host, denial: Denied) -> bool:
        """Whether some port of this denied host might be asked about."""
        within = rules.ceiling is None or any(each.opens(host) for each in rules.ceiling)
        return self.is_on and denial.rule == DEFAULT and within and could_be_meant(host)

    async def hold(self, number: int, rules: Rules, to: Destination, denial: Denied) -> Rules:
        """The rules under which a denied connection goes on. Raises Denied."""
        if not to.remedy or not self._may_ask(rules, to.host, denial):
            raise denial
        exact = parse_rule(str(to))
        if not (lasting := next(filter(rules.may_allow, (parse_rule(to.remedy), exact)), None)):
            raise denial
        outcome: asyncio.Future[Settle | None] = asyncio.get_running_loop().create_future()
        self._held[number] = to, outcome
        try:
            self._link.send(Held(number, str(to.host), to.port, str(lasting), reserved_kind(to.host)))
            settled = await outcome
        finally:
            del self._held[number]
            self._link.tell(NoLongerHeld(number))
        if settled and settled.refusal:
            raise Denied(f"{denial}, and {settled.refusal}", remedy=str(lasting))
        return AllowedOnce(rules, exact) if settled and settled.once else rules

    def settle(self, request: Settle) -> None:
        for number in self._held.keys() & request.connections:
            if not (outcome := self._held[number][1]).done():
                outcome.set_result(request)

    def review(self, rules: Rules) -> None:
        """Let go of the connections that a new rule allows."""
        for to, outcome in self._held.values():
            if rules.allowing(to) and not outcome.done():
                outcome.set_result(None)
