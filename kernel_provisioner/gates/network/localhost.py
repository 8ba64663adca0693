"""Explains a refused connection to the guest's own localhost, where the user probably meant the host's."""

from ...policy.hosts import HOST_LOOPBACK, parse_rule
from .dialer import is_listening
from .journal import Journal
from .rules import Denied, Destination, Rules

# Databases, queues and model servers, which notebooks use and seldom start. A program that waits for its own
# server is refused too, so any other port gets a note only if the host has a server on it.
_SERVICES = frozenset({1433, 1521, 3306, 5432, 5672, 6333, 6379, 7687, 8123, 9042, 9092, 9200, 11434, 27017})
MAX_PORTS = 8  # In one cell. The guest chooses them, and must not be able to list the host's servers.


class LocalRefusals:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._ports: set[int] = set()

    def next_cell(self) -> None:
        self._ports.clear()

    def explain(self, rules: Rules, port: int) -> None:
        if not port or port in self._ports or len(self._ports) >= MAX_PORTS:
            return
        self._ports.add(port)
        to, advice = Destination(HOST_LOOPBACK, port), ""
        try:
            rules.connect(to)
        except Denied as denial:
            if not denial.remedy:
                return
            if port not in _SERVICES and not (rules.may_allow(parse_rule(str(to))) and is_listening(port)):
                return
            advice = self._journal.how_to_allow(denial.remedy)
        self._journal.note(
            f"Nothing listens on localhost:{port}: in the sandbox, localhost is the sandbox itself. For the"
            f" server on your own machine, connect to {to}. {advice}".strip()
        )
