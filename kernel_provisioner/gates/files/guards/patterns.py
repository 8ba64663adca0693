"""The built-in lists, and matching gitignore-style patterns against folded paths. No I/O."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from pathspec import GitIgnoreSpec

from ....system.folding import TRAILING, fold, fold_case

CHECKPOINTS = ".ipynb_checkpoints"

# Programs on the host run or obey these files merely because they exist. Git's files are in git.py.
PROTECTED = (
    "jupyter-sandbox.toml",
    *(".vscode", "*.code-workspace", ".idea", ".zed", ".devcontainer", ".devcontainer.json"),
    *(".exrc", ".nvim.lua", ".vimrc", ".dir-locals.el"),
    *(".claude", ".mcp.json", ".cursor", ".codex", ".gemini", ".windsurf", ".aider.conf.yml"),
    *(".envrc", ".direnv", ".venv", ".pixi", "mise.toml", ".mise.toml"),
    *(".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".profile", ".cshrc", ".kshrc"),
    *(".zshrc", ".zshenv", ".zprofile", ".zlogin", ".zlogout", ".Rprofile", ".pdbrc", ".gdbinit"),
    *(".gitconfig", ".hg", ".jupyter", ".ipython", "jupyter_*config.py", "jupyter_*config.json"),
    *("ipython_config.py", "ipython_kernel_config.py"),
    *(CHECKPOINTS, ".~*.ipynb"),  # Jupyter puts these in a notebook's place.
)

HIDDEN = (
    *(".env", ".env.*", "!.env.example", "!.env.sample", "!.env.template"),
    *(".env~", ".env-checkpoint*"),  # The copies that editors and JupyterLab make.
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.kdbx", "*.pem"),
    *("!cacert.pem", "!ca.pem", "!ca-bundle.pem", "!cert.pem", "!chain.pem", "!fullchain.pem", "!roots.pem"),
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", "**/.docker/config.json", "**/.streamlit/secrets.toml"),
    *(".netrc", ".pgpass", ".my.cnf", ".pypirc", ".npmrc", ".git-credentials", ".vault-token"),
    *("credentials.json", "client_secret*.json", "service-account*.json", "service_account*.json"),
    *("kaggle.json", "*.tfstate", "*.tfstate.backup"),
)

# The files in which tools keep a login beside their cache. No pattern lifts these.
TOKENS = (
    *("token", "tokens", "*[._-]token", "*[._-]tokens", "token.json", "*[._-]token.json", "auth.json"),
    *("credentials", "credentials.*", "cookies", "cookies.*"),
)

_RECENT = 64  # The size of the cache. Checking one change looks up the same few paths several times.
_WILDCARDS = re.compile(r"[*?/]")


@cache
def _compiled(pattern: str) -> re.Pattern[str] | None:
    return next((each.regex for each in GitIgnoreSpec.from_lines([pattern]).patterns), None)


def _literal(pattern: str) -> str:
    """Text that every path which matches must contain."""
    plain = re.split(r"[\[\\]", pattern.removeprefix("!").strip(), maxsplit=1)[0]
    return max(_WILDCARDS.split(plain), key=len)


def _leads_into(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """Whether ``names`` match the start of ``pattern``: more than a leading ``**``, and not all of it."""
    places = {0}
    for name in names:
        places |= {place + 1 for place in places if pattern[place : place + 1] == ["**"]}
        places = {
            place + (pattern[place] != "**")
            for place in places
            if place < len(pattern) and fnmatchcase(name, pattern[place])
        }
    return any(0 < place < len(pattern) for place in places)


class Patterns:
    """A list of patterns in which the last match wins. Each is compiled when it could first match."""

    def __init__(self, patterns: Iterable[str], beneath: "Patterns | None" = None) -> None:
        folded = [(pattern, fold_case(pattern)) for pattern in patterns]
        self._patterns = [(text, pattern, _literal(pattern)) for text, pattern in reversed(folded)]
        literals = sorted({re.escape(literal) for _, _, literal in self._patterns})
        self._might_match = re.compile("|".join(literals) if literals else "(?!)").search
        self._beneath = beneath
        self.match = lru_cache(_RECENT)(self._decide)
        self._nested: list[tuple[str, list[str]]] = [
            (text, pattern.strip("/").split("/"))
            for text, pattern in folded
            if "/" in pattern.strip("/") and not pattern.startswith("!")
        ] + (beneath._nested if beneath else [])

    def _decide(self, path: str, is_folder: bool) -> str | None:
        """Return the last pattern that matches ``path``. One that starts with ``!`` lifts the rule."""
        slash = "/" if is_folder else ""
        spelled = fold_case(path)
        found = self._match(spelled + slash)
        if (found is None or found[0] == "!") and (trimmed := TRAILING.sub("", spelled)) != spelled:
            return self._match(trimmed + slash) or found
        return found

    def _match(self, path: str) -> str | None:
        if self._might_match(path):
            for text, pattern, literal in self._patterns:
                if literal in path and (regex := _compiled(pattern)) and regex.search(path):
                    return text
        return self._beneath._match(path) if self._beneath else None

    def passing_through(self, path: str) -> str | None:
        """A pattern that names something beneath ``path``, as ``data/raw`` does for ``data``."""
        names = fold(path).split("/")
        return next((text for text, pattern in self._nested if _leads_into(pattern, names)), None)


BUILT_IN_PROTECTED = Patterns(PROTECTED)
BUILT_IN_HIDDEN = Patterns(HIDDEN)
CACHE_TOKENS = Patterns(TOKENS)
