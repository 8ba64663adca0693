"""The note for code that looks for a hidden ``.env``: how to use its keys as secrets. It shows no value."""

import json
import re
from contextlib import suppress
from pathlib import Path

from ...policy import Policy, dotenv, remedy
from ...policy.patterns import literal
from .beneath import read_at
from .tree import Share

_NAME = re.compile(r"\.env(\.[\w.-]+)?")
_SECRET = re.compile(r"KEY|TOKEN|SECRET")
_MAX_KEYS = 4
_SOME_HOST = "api.example.org"
_HOSTS = {
    "ANTHROPIC_API_KEY": "api.anthropic.com",
    "GEMINI_API_KEY": "generativelanguage.googleapis.com",
    "GH_TOKEN": "api.github.com",
    "GITHUB_TOKEN": "api.github.com",
    "HF_TOKEN": "huggingface.co",
    "OPENAI_API_KEY": "api.openai.com",
}


def advice(share: Share, path: str, policy: Policy) -> str | None:
    """What to do about a hidden file, if it is a ``.env``. It is empty if the kernel has each key already."""
    if share.area != "project" or not path.isprintable() or not _NAME.fullmatch(path.rpartition("/")[2]):
        return None
    keys: list[str] = []
    with suppress(OSError):
        keys = dotenv.keys(read_at(share.root, path, dotenv.MAX_SIZE + 1))
    missing = [key for key in keys if key not in policy.secrets and key not in policy.env]
    if not missing:
        return "" if keys else None
    secret = [key for key in missing if _SECRET.search(key)]
    if not secret and any(key in policy.secrets for key in keys):
        given = [name if value is None else f"{name}=..." for name, value in policy.env.items()]
        line = remedy(
            "env", [*given, *(f"{key}=..." for key in missing[:_MAX_KEYS])], purpose="To give it those"
        )
        return f"The kernel has its secrets, but no other key. {line} Replace the dots with the values."
    # The user's settings hold for every project, and most have no such key.
    entries = {
        key: {"dotenv": path, "hosts": [_HOSTS.get(key, _SOME_HOST)], "optional": True}
        for key in (secret or missing[:1])[:_MAX_KEYS]
    }
    replace = f" Replace {_SOME_HOST} with the host that takes the key." * any(
        key not in _HOSTS for key in entries
    )
    return (
        "Its keys can be secrets, which work in requests and never enter the sandbox."
        f" {remedy('secrets', policy.secrets | entries)}{replace} Each host must also be allowed."
        f" To show the whole file instead, add {json.dumps('!' + literal(Path(path)))} to `hide`."
    )
