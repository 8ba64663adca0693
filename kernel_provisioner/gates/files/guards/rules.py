"""Whether a path is hidden or protected: the user's patterns, then the built-in ones, anchors and git."""

from collections.abc import Iterator

from ....notebook_marks import is_notebook
from ....policy import Policy
from ....system.folding import fold
from ....system.symlinks import join, relative
from ..beneath import status_at
from ..tree import Inode, Share
from . import git
from .patterns import BUILT_IN_HIDDEN, BUILT_IN_PROTECTED, CACHE_TOKENS, Patterns

NOTEBOOK, ENVIRONMENT = "*.ipynb", "pyvenv.cfg"
AUTHORABLE = (NOTEBOOK, ENVIRONMENT, git.CONFIG, git.SAMPLE)

_UNDO_TEMPORARY = ".jupyter-sandbox-undo-"
_WHOLE_FOLDER = ("/", "**")  # A `!` pattern with one of these endings lifts everything in a folder.


class Anchors:
    """A set of paths with a rule for each. The rule also covers everything beneath the path."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}
        self._above: dict[str, str] = {}

    def add(self, path: str, rule: str) -> bool:
        """Add an anchor, and return whether it is new."""
        if not path or (path := fold(path)) in self._rules:
            return False
        self._rules[path] = rule
        while path := path.rpartition("/")[0]:
            self._above[path] = rule
        return True

    def covering(self, path: str) -> str | None:
        path = fold(path) if self._rules else ""
        while path and path not in self._rules:
            path = path.rpartition("/")[0]
        return self._rules.get(path)

    def passing_through(self, path: str) -> str | None:
        return self._above.get(fold(path))


class Rules:
    def __init__(self, share: Share, policy: Policy, outer: "tuple[Rules, str] | None" = None) -> None:
        """``outer`` gives the rules of a share that holds this one, and this one's path there."""
        self._root = share.root
        self._outer = outer
        self._hide = Patterns(policy.hide, BUILT_IN_HIDDEN)
        # This pattern exempts authored files, so it must not take the place of a stricter rule that also
        # matches, as `.ipynb_checkpoints` does. It is therefore applied last, with the patterns that lift it.
        self._protect = Patterns([each for each in policy.protect if each != NOTEBOOK], BUILT_IN_PROTECTED)
        self._notebooks = Patterns(each for each in policy.protect if each == NOTEBOOK or each[0] == "!")
        self.hidden = Anchors()
        self.protected = Anchors()
        self.read_only = Anchors()  # The read-only mounts inside a writable one. No pattern lifts these.
        self.caches = Anchors()  # The mounted caches inside this share.
        # Only the environments that the warden named. The guest could fake any other.
        self.environments = Anchors()
        self.hidden_inodes: dict[Inode, str] = {}  # Hidden files that have other names.
        # link -> destination, for the user's links that a pattern passes through.
        self.detours: dict[str, str] = {}

    def hiding(self, path: str, is_folder: bool) -> str | None:
        if _UNDO_TEMPORARY in path.lower():
            return _UNDO_TEMPORARY + "*"
        in_cache = not is_folder and self.caches.covering(path)
        if in_cache and (rule := CACHE_TOKENS.match(path.rpartition("/")[2], False)):
            return rule
        if self._outer and path and (rule := self._outer[0].hiding(join(self._outer[1], path), is_folder)):
            return rule
        for name in self._names(path) if self.detours else (path,):
            if (rule := self._hide.match(name, is_folder)) is not None:
                # Built-in patterns must not hide an environment called .env, or the certificates in it.
                is_built_in = BUILT_IN_HIDDEN.match(name, is_folder) == rule
                return None if rule[0] == "!" or (is_built_in and self.environments.covering(name)) else rule
        return self.hidden.covering(path)

    def protecting(self, path: str, is_folder: bool) -> str | None:
        """The rule that protects ``path``. The rules in ``AUTHORABLE`` exempt files that this kernel made."""
        outer = (
            self._outer[0].protecting(join(self._outer[1], path), is_folder) if self._outer and path else None
        )
        if outer and outer not in AUTHORABLE:
            return outer
        if rule := self._protecting(path, is_folder) or outer:
            return rule
        is_protected = not is_folder and is_notebook(path) and self._notebooks.match(path, False) == NOTEBOOK
        return NOTEBOOK if is_protected else None

    def _protecting(self, path: str, is_folder: bool) -> str | None:
        if not path:
            return None
        if rule := self.read_only.covering(path):
            return rule
        for name in self._names(path) if self.detours else (path,):
            if (rule := self._protect.match(name, is_folder)) is not None:
                return self._beneath_lift(name, rule, is_folder) if rule[0] == "!" else rule
        if rule := self.environments.covering(path) or self.protected.covering(path):
            return rule
        names = fold(path).split("/")
        if rule := git.rule_for(names, is_folder, lambda depth: self._holds_repository(path, depth)):
            return rule
        return ENVIRONMENT if names[-1] == ENVIRONMENT else None

    def covering(self, path: str) -> str | None:
        """The rule that covers ``path`` as a file or as a folder. A link's target may later be either."""
        for is_folder in (False, True):
            if rule := self.hiding(path, is_folder) or self.protecting(path, is_folder):
                return rule
        return None

    def passing_through(self, path: str) -> str | None:
        """A rule for something beneath ``path``. A link at ``path`` would replace what that rule covers."""
        if self._outer and (rule := self._outer[0].passing_through(join(self._outer[1], path))):
            return rule
        lists = (self._protect, self._hide, self.protected, self.read_only, self.environments, self.hidden)
        return next(filter(None, (each.passing_through(path) for each in lists)), None)

    def lift(self, path: str, is_folder: bool) -> str | None:
        """The user's pattern that lifts protection from ``path``, or from a folder above it."""
        rule = self._protect.match(path, is_folder)
        return rule if rule and rule[0] == "!" else None

    def is_git_lifted(self, path: str, is_folder: bool) -> bool:
        """Whether ``path`` may be a bare repository, or a link in a git folder."""
        lift = self.lift(path, is_folder)
        return lift is not None and (lift.endswith(_WHOLE_FOLDER) or ".git" in lift)

    def _beneath_lift(self, path: str, lift: str, is_folder: bool) -> str | None:
        """The built-in rule that still protects ``path`` inside a folder whose name is lifted.

        The guest can give a folder a lifted name, such as x.ipynb. That must not lift everything in it.
        """
        names = path.split("/")
        for depth in () if lift.endswith(_WHOLE_FOLDER) else range(1, len(names)):
            if self._protect.match("/".join(names[:depth]), True) == lift:
                rest = "/".join(names[depth:])
                rule = BUILT_IN_PROTECTED.match(rest, is_folder)
                return rule or git.rule_for(fold(rest).split("/"), is_folder, lambda depth: False)
        return None

    def markers(self, folder: str) -> set[str]:
        return {key for key, name in git.MARKERS.items() if status_at(self._root, join(folder, name))}

    def _holds_repository(self, path: str, depth: int) -> bool:
        folder = "/".join(path.split("/")[:depth])
        return bool(status_at(self._root, join(folder, "HEAD"))) and git.is_repository(self.markers(folder))

    def _names(self, path: str) -> Iterator[str]:
        yield path
        for link, destination in self.detours.items():
            if rest := relative(fold(path), fold(destination)):
                yield join(link, rest)
