"""Everything that follows from a claim: the rules, the secrets, and what the guest is told of them."""

from functools import cached_property

from ...policy.hosts import HostRule, parse_rule
from ...protocol.checkpoints import NetworkTables
from ...protocol.gates import ClaimNetwork, GuestNetwork
from . import secrets
from .authority import Authority
from .dialer import Dialer
from .pip_config import read_netrc, read_settings
from .pip_index import PipIndex
from .rules import Rules
from .trust import Trust

_FOLDER = "/run/sandbox-network"  # Written by guest/network/files.py.
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS", "MAMBA_SSL_VERIFY",
)  # fmt: skip
_PIP_VARIABLES = {
    "index-url": ("PIP_INDEX_URL", "UV_INDEX_URL"),
    "extra-index-url": ("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"),
}


class Claim:
    def __init__(self, request: ClaimNetwork) -> None:
        policy = self._policy = request.policy
        self._environ = {"HOME": request.home, **request.environ}
        self._python = request.python
        self._shared = request.shared
        self._saved_authority = request.tables.authority if request.tables else None
        self.rules = Rules(policy.allow_hosts, policy.deny_hosts, policy.inspect_hosts)
        if request.granted is not None:
            self.rules.granted = [parse_rule(each, broad=True) for each in request.granted]
        if request.ceiling is not None:
            self.rules.ceiling = [parse_rule(each, broad=True) for each in request.ceiling]
        self.secrets = secrets.load(request, self._environ)
        self.trust = Trust(self._environ)
        self.dialer = Dialer(self._environ, self.trust)
        self.generation = 0
        self.set_allowed(self.rules.allowed)

    @cached_property
    def authority(self) -> Authority:
        return Authority(self._saved_authority)

    def tables(self) -> NetworkTables:
        placeholders = {secret.name: secret.placeholder.decode() for secret in self.secrets}
        is_made = "authority" in vars(self)
        return NetworkTables(placeholders, self.authority.saved() if is_made else self._saved_authority)

    def set_allowed(self, allowed: list[HostRule]) -> None:
        if not self.rules.wants_pip(allowed):
            self.rules.pip = None
        elif self.rules.pip is None:
            settings = read_settings(self._python, self._environ, self._shared)
            self.rules.pip = PipIndex(settings, read_netrc(self._environ))
        self.rules.allowed = allowed
        self.generation += 1

    def variables(self) -> dict[str, str]:
        """For the kernel. They name files, whose content can change when a rule is allowed later."""
        variables = dict.fromkeys(_BUNDLE_VARIABLES, f"{_FOLDER}/ca-bundle.crt")
        variables["PIP_CONFIG_FILE"] = f"{_FOLDER}/pip.conf"
        variables = {name: path for name, path in variables.items() if self._policy.env.get(name) is None}
        for key, value in self.rules.pip.guest_settings.items() if self.rules.pip else ():
            variables |= dict.fromkeys(_PIP_VARIABLES.get(key, ()), value)
        return variables | {secret.name: secret.placeholder.decode() for secret in self.secrets}

    def for_guest(self) -> GuestNetwork:
        certificates = pip = ""
        if self.rules.allowed or self._policy.unlisted_hosts == "ask":
            ours = self.authority.certificate if self.secrets or self.rules.may_inspect() else ""
            certificates = ours + self.trust.added_certificates()
        if self.rules.pip:
            lines = [f"{key} = {value}\n" for key, value in self.rules.pip.guest_settings.items()]
            pip = "".join(["[global]\n", *lines])
        return GuestNetwork(self.generation, certificates, pip)
