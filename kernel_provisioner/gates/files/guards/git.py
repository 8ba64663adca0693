"""Which of git's files make it run programs, and which config is harmless. No I/O.

Paths here are folded and split into names.
"""

import re
from collections.abc import Callable, Collection, Iterator

MAX_CONFIG = 1 << 16  # A clone's config is some 300 bytes.

# A folder is a repository when it holds enough of these, whatever it is called.
MARKERS = {"head": "HEAD", "objects": "objects", "refs": "refs", "commondir": "commondir"}

CONFIG, SAMPLE = ".git/config", ".git/hooks/*.sample"  # Protected unless authored.

_NEVER = {
    "hooks": ".git/hooks",
    "config.worktree": ".git/config.worktree",
    "commondir": ".git/commondir",
    "gitdir": ".git/gitdir",
    "alternates": ".git/objects/info/alternates",
    "http-alternates": ".git/objects/info/alternates",
    "rebase-merge": ".git/rebase-merge",  # `git rebase --continue` runs the commands listed there.
    "sequencer": ".git/sequencer",  # `git cherry-pick --continue` runs the merge strategy named there.
}
_TELLING = {*_NEVER, "config"}

_ANY = r".*"
_BOOLEAN = r"true|false"
# Not NAME::ADDRESS or an unknown scheme, which run a helper, and nothing that could pass for an option.
_LOCATION = r"(?!.*::|.*[/@:\[]-|-)(?:(?:https?|ssh|git|file)://|(?!.*://))[^\"]+"
_ALLOWED = {
    **dict.fromkeys(("core.repositoryformatversion", "core.filemode", "core.logallrefupdates"), _ANY),
    **dict.fromkeys(("core.bare", "core.ignorecase", "core.symlinks", "core.precomposeunicode"), _BOOLEAN),
    **dict.fromkeys(("core.autocrlf", "core.eol", "core.quotepath", "core.checkstat"), _ANY),
    **dict.fromkeys(("core.sparsecheckout", "core.sparsecheckoutcone", "gc.auto"), _ANY),
    **dict.fromkeys(("extensions.objectformat", "extensions.refstorage"), r"\w+"),
    **dict.fromkeys(("user.name", "user.email", "init.defaultbranch", "lfs.repositoryformatversion"), _ANY),
    **dict.fromkeys(("pull.rebase", "pull.ff", "push.default", "push.autosetupremote"), r"\w+"),
    **dict.fromkeys(("commit.gpgsign", "tag.gpgsign"), "false"),
    **dict.fromkeys(("remote.*.url", "remote.*.pushurl", "branch.*.remote"), _LOCATION),
    **dict.fromkeys(("remote.*.fetch", "branch.*.merge"), r"\+?refs/.*"),
    "remote.*.tagopt": "--no-tags|--tags",
    "branch.*.rebase": _BOOLEAN,
}

_SECTION = re.compile(r'\[([A-Za-z0-9-]+)(?: "([^"]*)")?\]')
_SETTING = re.compile(r"([A-Za-z][A-Za-z0-9-]*)[ \t]*=[ \t]*(.*)")
# With these, git would see other lines than we do.
_CONFUSING = re.compile(r"[\\\x00-\x08\x0b-\x1f\x7f]")


def is_repository(markers: Collection[str]) -> bool:
    return "head" in markers and ("commondir" in markers or ("objects" in markers and "refs" in markers))


def rule_for(names: list[str], is_folder: bool, holds_repository: Callable[[int], bool]) -> str | None:
    """The rule that covers a path. ``holds_repository(n)`` says if its first n names are a repository."""
    if names[-1] == ".git" and not is_folder:
        return ".git"  # A file or link of this name sends git to another folder.
    if _TELLING.isdisjoint(names):
        return None
    for depth in range(len(names)):
        is_git = (depth and names[depth - 1] == ".git") or holds_repository(depth)
        if is_git and (rule := _rule_within(names[depth:], is_folder)):
            return rule
    return None


def _rule_within(names: list[str], is_folder: bool) -> str | None:
    if names[0] in ("refs", "logs"):
        return None  # A branch may have any name.
    if "hooks" in names:
        within = names[names.index("hooks") + 1 :]
        if not within and is_folder:
            return None
        if len(within) == 1 and within[0].endswith(".sample") and not is_folder:
            return SAMPLE
    if rule := next((_NEVER[name] for name in names if name in _NEVER), None):
        return rule
    return CONFIG if names[-1] == "config" and not is_folder else None


def objection(config: bytes) -> str | None:
    """Why the sandbox may not leave this config, if it may not."""
    if len(config) > MAX_CONFIG:
        return f"more than {MAX_CONFIG} bytes"
    text = config.decode("latin-1")
    if _CONFUSING.search(text):
        return "a backslash or a control character"
    section = None
    for line in text.split("\n"):
        if not (line := line.strip(" \t")) or line[0] in "#;":
            continue
        if found := _SECTION.fullmatch(line):
            section = found[1].lower() + ("" if found[2] is None else ".*")
        elif section and (found := _SETTING.fullmatch(line)):
            key = f"{section}.{found[1].lower()}"
            if key not in _ALLOWED:
                return f"the key {key[:80]}"
            if not re.fullmatch(_ALLOWED[key], found[2]):
                return f"that value of {key}"
        else:
            return "a line that is not a plain setting"
    return None


def paths_in(config: bytes) -> Iterator[tuple[str, str]]:
    """Each key of the user's own config that names something for git to read or run, with its value."""
    setting = r'^[ \t]*(?:\[[^\]\n]*\])?[ \t]*(hookspath|path|fsmonitor)[ \t]*=[ \t]*"?([^"#;\r\n]+)'
    for key, value in re.findall(setting, config.decode(errors="surrogateescape"), re.I | re.M):
        if (value := value.strip()) not in ("true", "false"):
            yield key.lower(), value
