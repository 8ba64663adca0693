"""Every decision about where the guest may go. Each method returns the rule that allows, or raises Denied."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Network
from typing import NamedTuple

from ...errors import SandboxError
from ...policy import presets
from ...policy.hosts import (
    HOST_LOOPBACK,
    METADATA,
    PIP,
    WEB_PORTS,
    Address,
    Host,
    HostRule,
    bracketed,
    parse_rule,
    plain_path,
    reserved_kind,
)
from .pip_config import public_indexes
from .pip_index import PipIndex

DEFAULT = "default"  # The `rule` of a denial that no rule asked for.
ADMINISTRATOR = "Only the administrator can allow it, in the ceiling of allow_hosts."
UNCHECKED = (
    "Other protocols need a rule in allow_hosts with the port and no method or path, for a host that is in"
    " neither inspect_hosts nor a secret's hosts."
)
NO_PROXY = "A sandbox needs no proxy. Have the program connect directly, and allow its real destination."
_BY_NAME = "Have the program connect to that host by its own name."
_NAT64 = IPv6Network("64:ff9b::/96")


class Destination(NamedTuple):
    host: Host
    port: int

    def __str__(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"

    @property
    def remedy(self) -> str | None:
        """The rule that a note suggests. Cloud libraries probe for a metadata service unasked: never that."""
        if not self.port or reserved_kind(self.host) == METADATA:
            return None
        if isinstance(self.host, str) and not could_be_meant(self.host):
            return None
        return bracketed(self.host) if self.port in WEB_PORTS else str(self)


class Denied(Exception):
    """Its text says why. ``remedy`` is a rule that would allow the attempt, if there is one.

    ``advice`` is a sentence on what to do where no such rule helps. A ``quiet`` denial gets no note.
    """

    def __init__(
        self,
        why: str,
        *,
        rule: str = DEFAULT,
        remedy: str | None = None,
        advice: str = "",
        quiet: bool = False,
        address: Address | None = None,
    ) -> None:
        super().__init__(why)
        self.rule, self.remedy, self.advice, self.quiet = rule, remedy, advice, quiet
        self.address = address  # It is set if the name is allowed, and this address of it is not.


class Rules:
    def __init__(self, allow: Iterable[str] = (), deny: Iterable[str] = (), inspect: Iterable[str] = ()):
        self.allowed = [parse_rule(each, broad=True) for each in allow]
        self.pip: PipIndex | None = None  # What @pip stands for, while it is allowed.
        # Under the machine's service, the administrator's ceiling. Nothing local is dialled beyond it.
        self.granted: list[HostRule] | None = None
        self._denied = [parse_rule(each, broad=True) for each in deny]
        self._inspected = [parse_rule(each, broad=True) for each in inspect]
        self.ceiling: list[HostRule] | None = None  # The administrator's, for `allow_hosts`.

    def wants_pip(self, allowed: list[HostRule]) -> bool:
        return HostRule(PIP) in allowed and HostRule(PIP) not in self._denied

    def lookup(self, host: Host) -> str:
        self._refuse(rule for rule in self._denied if rule.has_host(host) and not rule.ports)
        if rule := next((rule for rule in self._in_force() if rule.opens(host)), None):
            return str(rule)
        if self.pip and self.pip.has_host(host):
            return PIP
        remedy = f"{host}:PORT" if host == HOST_LOOPBACK else bracketed(host)
        is_index = any(host == each.host for each in public_indexes()[:1])
        preset = PIP if is_index else presets.preset_for(host)
        if preset and self.may_allow(HostRule(preset)):
            remedy = preset
        raise Denied("it is not in allow_hosts", remedy=remedy if could_be_meant(host) else None)

    def connect(self, to: Destination) -> str:
        self._refuse(self._denying(to))
        if allowing := self.allowing(to):
            return str(min(allowing, key=lambda rule: rule.narrowed))
        if self.pip and self.pip.serves(*to):
            return PIP
        raise Denied("it is not in allow_hosts", remedy=to.remedy)

    def address(self, to: Destination, address: Address) -> None:
        """Judge an address that an allowed destination resolves to."""
        at = Destination(address, to.port)
        self._refuse(self._denying(at))
        if address in _NAT64 and isinstance(to.host, str):
            return self.address(to, IPv4Address(int(address) & 0xFFFFFFFF))
        self.grant(to, address)
        if to.host in (address, HOST_LOOPBACK) or not (kind := reserved_kind(address)):
            return None
        if any(not rule.narrowed for rule in self.allowing(at)):
            return None
        if self.pip and self.pip.may_reach(*to, kind):
            return None
        raise Denied(f"it resolves to {address}, which is {kind}", remedy=at.remedy, address=address)

    def grant(self, to: Destination, address: Address, proxy: bool = False) -> None:
        """Judge an address that is about to be dialled, for a rule, for pip's settings or as a proxy."""
        if self.granted is None or not (kind := reserved_kind(address)):
            return
        names: list[Host] = [address, *([HOST_LOOPBACK] if str(address) in ("127.0.0.1", "::1") else [])]
        if to.host in names and self.allowing(to) and not proxy:  # Each rule is within the ceiling.
            return
        at = Destination(address, to.port)
        whole = [rule for rule in self.granted if not rule.narrowed and rule.has_port(to.port)]
        if not any(rule.opens(name) for rule in whole for name in names):
            what = f"the proxy {at}" if proxy else str(at)
            raise Denied(f"{what} is {kind}, which needs the administrator's grant", advice=ADMINISTRATOR)

    def request(self, to: Destination, at: Address | None, method: str, path: str, carries: str = "") -> str:
        """``carries`` names what the request has beyond its method and path, such as a GET's body."""
        plain = plain_path(path)
        for rule in self._denying(to, at):
            if _denies(rule, method, plain) or (carries and _denies(rule, None, plain)):
                raise _forbidden(rule)
        allowing = self.allowing(to)
        for rule in allowing:
            if not rule.narrowed or (not carries and rule.has_request(method, plain)):
                return str(rule)
            if (
                isinstance(rule, presets.PresetRule)
                and not carries
                and method == "POST"
                and rule.has_post(path)
            ):
                return str(rule)
        names = [
            f"{rule} (downloads)" if isinstance(rule, presets.PresetRule) else str(rule) for rule in allowing
        ]
        if self.pip and self.pip.serves(*to):
            if not carries and self.pip.allows(*to, method, path):
                return PIP
            names.append(f"{PIP} (downloads)")
        why = f"only {' and '.join(names[:3]) or 'other hosts'} is allowed"
        quiet = any(presets.is_telemetry(rule, path) for rule in allowing)
        raise Denied(f"it carries {carries}, and {why}" if carries else why, remedy=to.remedy, quiet=quiet)

    def name(self, to: Destination, named: Host) -> None:
        """Judge the name that a connection asks its server for: TLS's SNI, or HTTP's Host."""
        if isinstance(to.host, str) and not same_server(to.host, named):
            raise Denied(f"it asks that server for another host, {named}", advice=_BY_NAME)
        self._refuse(self._denying(Destination(named, to.port)))
        if named != to.host and not isinstance(to.host, str) and self._denying(Destination(named, to.port)):
            raise Denied(f"deny_hosts narrows {named}, so it must be reached by that name")

    def narrows(self, to: Destination, at: Address | None) -> bool:
        """Whether each request must be judged, so that nothing but HTTP can pass."""
        return bool(self._denying(to, at)) or all(rule.narrowed for rule in self.allowing(to))

    def inspects(self, to: Destination) -> bool:
        if self.pip and self.pip.serves(*to):
            return True
        return any(_touches(rule, to) for rule in self._inspected)

    def ports_of(self, host: Host) -> list[int]:
        """The ports of ``host`` that are allowed one by one, not as part of a range."""
        ranges = [rule.ports or WEB_PORTS for rule in self.allowed if rule.opens(host)]
        ports = {port for each in ranges if len(each) <= len(WEB_PORTS) for port in each}
        ports |= {port for each, port in self.pip or () if each == host}
        return sorted(port for port in ports if not self._denying(Destination(host, port)))

    def may_inspect(self) -> bool:
        narrowed = any(rule.narrowed for rule in self._in_force() + self._denied)
        return bool(self.pip or self._inspected or narrowed)

    def may_allow(self, rule: HostRule) -> bool:
        """Whether ``allow`` would take this rule."""
        denied = any(_on_every_port(denying).covers(rule) for denying in self._denied)
        return not denied and (self.ceiling is None or any(each.covers(rule) for each in self.ceiling))

    def allowing(self, to: Destination) -> list[HostRule]:
        return [rule for rule in self._in_force() if rule.opens(to.host) and rule.has_port(to.port)]

    def with_rule(self, rule: HostRule) -> list[HostRule]:
        """What `allowed` would be after ``allow``."""
        for denying in self._denied:
            if _on_every_port(denying).covers(rule):
                raise SandboxError(f"Cannot allow {rule}: deny_hosts has {denying}, and deny_hosts wins.")
        return self.allowed if rule in self.allowed else [*self.allowed, rule]

    def without_rule(self, rule: HostRule) -> list[HostRule]:
        """What `allowed` would be after ``revoke``. It never seems to succeed while the host stays open."""
        wide = _on_every_port(rule)
        kept = [each for each in self.allowed if not wide.covers(each)]
        aliases = _aliases(wide)
        others = [
            str(each) for each in self._expanded(kept) if any(_overlap(alias, each) for alias in aliases)
        ]
        if self.pip and HostRule(PIP) in kept and any(_touches(rule, Destination(*to)) for to in self.pip):
            others.append(PIP)
        if others:
            raise SandboxError(f"Cannot revoke {rule}: '{others[0]}' also allows it. Revoke that rule.")
        if kept == self.allowed:
            listed = ", ".join(map(str, kept)) or "nothing"
            raise SandboxError(f"Cannot revoke {rule}: it is not allowed. This kernel allows {listed}.")
        return kept

    def _in_force(self) -> list[HostRule]:
        return self._expanded(self.allowed)

    def _expanded(self, rules: list[HostRule]) -> list[HostRule]:
        """``rules``, and the hosts of those presets among them that ``deny_hosts`` has not turned off."""
        return [
            *rules,
            *(each for rule in rules if rule not in self._denied for each in presets.rules_of(rule)),
        ]

    def _denying(self, to: Destination, at: Address | None = None) -> list[HostRule]:
        places = [to] if at is None else [to, Destination(at, to.port)]
        if self._denied and any(reserved_kind(each.host) == "loopback" for each in places):
            places.append(Destination(HOST_LOOPBACK, to.port))  # To deny that name is to deny its addresses.
        return [rule for rule in self._denied if any(_touches(rule, each) for each in places)]

    @staticmethod
    def _refuse(denying: Iterable[HostRule]) -> None:
        for rule in denying:
            if not rule.narrowed:
                raise _forbidden(rule)


def _forbidden(rule: HostRule) -> Denied:
    advice = (
        f'To allow it, take "{rule}" out of deny_hosts. `jupyter sandbox policy` names the file that has it.'
    )
    return Denied("deny_hosts forbids it", rule=str(rule), advice=advice)


def could_be_meant(host: Host) -> bool:
    """Libraries probe for a metadata service and look up addresses' names by themselves."""
    if not isinstance(host, str):
        return reserved_kind(host) in (None, "private", "loopback")
    first, last = host.partition(".")[0], host.rpartition(".")[2]
    is_metadata = first in ("metadata", "instance-data") and last in (first, "internal", "goog")
    return not is_metadata and last not in ("localhost", "arpa")


def same_server(host: Host, named: Host) -> bool:
    """A server on the host's loopback knows itself as localhost."""
    return named == host or (host == HOST_LOOPBACK and str(named) in ("localhost", "127.0.0.1", "::1"))


def _touches(rule: HostRule, to: Destination) -> bool:
    """How a rule that takes away matches: with no port given, on every port."""
    return rule.has_host(to.host) and (rule.ports is None or to.port in rule.ports)


def _on_every_port(rule: HostRule) -> HostRule:
    return HostRule(rule.target, rule.ports or range(1, 65536), rule.methods, rule.path)


def _aliases(rule: HostRule) -> list[HostRule]:
    """``rule``, and where it touches the host's loopback, the same under each of that one's names."""
    names = [parse_rule(f"{name}:1").target for name in (HOST_LOOPBACK, "127.0.0.1", "[::1]")]
    if not any(HostRule(rule.target).covers(HostRule(name)) for name in names):
        return [rule]
    return [HostRule(name, rule.ports, rule.methods, rule.path) for name in (rule.target, *names)]


def _overlap(one: HostRule, other: HostRule) -> bool:
    """Whether some request is allowed by both."""
    pair = (one, other), (other, one)
    return (
        any(HostRule(a.target).covers(HostRule(b.target)) for a, b in pair)
        and any(b.has_port(port) for a, b in pair for port in ((a.ports[0],) if a.ports else WEB_PORTS))
        and (one.methods is None or other.methods is None or bool(one.methods & other.methods))
        and any(a.has_path(b.path or "/*") for a, b in pair)
    )


def _denies(rule: HostRule, method: str | None, path: str | None) -> bool:
    """Errs towards denying: many servers ignore letter case and a final slash. None is "could be any"."""
    if rule.methods is not None and method is not None and method.upper() not in rule.methods:
        return False
    if rule.path is None or path is None:
        return True
    folded, path = HostRule(rule.target, path=rule.path.casefold()), path.casefold().rstrip("/")
    return folded.has_path(path) or folded.has_path(f"{path}/")
