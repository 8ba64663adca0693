"""What ``@huggingface``, ``@github``, ``@conda`` and ``@npm`` stand for. No I/O.

Each allows GET and HEAD on its service's hosts, and the few POSTs that only read. Such a POST is matched as
it was sent, whole and with a fixed number of parts, so that no repository's name can make it another request.
"""

import re
from dataclasses import dataclass

from .hosts import Host, HostRule

_NAME = r"(?!\.\.?(?![\w.-]))[\w.-]+"  # One part of a path, other than "." and "..".
_REPOSITORY = rf"/{_NAME}/{_NAME}"
_AUDIT = r"/-/npm/v1/security/(advisories/bulk|audits/quick)"

# By host, a pattern for the paths that take a POST.
_HOSTS: dict[str, dict[str, str]] = {
    "@huggingface": {
        "huggingface.co": rf"/api/(models|datasets|spaces){_REPOSITORY}/paths-info/{_NAME}(%2F{_NAME})*",
        "hf.co": "",
        "datasets-server.huggingface.co": "",
        **dict.fromkeys(("cdn-lfs.hf.co", "cdn-lfs-us-1.hf.co", "cdn-lfs-eu-1.hf.co"), ""),
        **dict.fromkeys(("*.cdn.hf.co", "*.xethub.hf.co", "*.xethub-eu.hf.co"), ""),
    },
    "@github": {
        # Git fetches with git-upload-pack. Git LFS's batch only names addresses: an upload is then a PUT.
        "github.com": rf"{_REPOSITORY}/(git-upload-pack|info/lfs/objects/batch)",
        **dict.fromkeys(("api.github.com", "codeload.github.com"), ""),
        **{
            f"{name}.githubusercontent.com": ""
            for name in ("raw", "gist", "objects", "release-assets", "media", "github-cloud")
        },
    },
    "@conda": dict.fromkeys(
        ("conda.anaconda.org", "repo.anaconda.com", "binstar-cio-packages-prod.s3.amazonaws.com"), ""
    ),
    "@npm": {"registry.npmjs.org": _AUDIT, "registry.yarnpkg.com": _AUDIT},
}


@dataclass(frozen=True)
class PresetRule(HostRule):
    """One host of a preset. Records and notes call it by the preset's name."""

    preset: str = ""
    posts: str = ""

    def has_post(self, path: str) -> bool:
        return bool(self.posts and re.fullmatch(self.posts, path, re.ASCII))

    def __str__(self) -> str:
        return self.preset


_RULES = {
    HostRule(preset): [
        PresetRule(host, methods=frozenset({"GET", "HEAD"}), preset=preset, posts=posts)
        for host, posts in hosts.items()
    ]
    for preset, hosts in _HOSTS.items()
}


def rules_of(rule: HostRule) -> list[PresetRule]:
    """The hosts of ``rule``, if it is one of these presets."""
    return _RULES.get(rule, [])


def preset_for(host: Host) -> str | None:
    return next((each.preset for rules in _RULES.values() for each in rules if each.has_host(host)), None)


def is_telemetry(rule: HostRule, path: str) -> bool:
    """Hugging Face's downloader reports on each transfer, and carries on when it cannot."""
    return str(rule) == "@huggingface" and path == "/v1/telemetry"
