"""What a sandbox may do, and which folder it may see.

A *setting* is one name of the flat set that TOML files, traitlets and kernelspecs share. A *policy* is a
value for every setting. A *layer* is one source of values; later layers win, except that a project's file
may only *tighten* and that the administrator's *ceilings* bind all the others. The *project* is the one
folder that the sandbox shares with the host.

- A value that is not understood stops the launch. Nothing is skipped or guessed.
- A project's file is untrusted: no content, and no kind of file, makes the policy looser.
- This package is on the path of every kernel start, so it imports the standard library only.
"""

from .bounds import check_ceiling
from .layers import Origin, Resolved, resolve
from .project import Project, find_project, refusal
from .remedies import raising, remedy
from .settings import SETTINGS, Policy
from .user_file import add_allowed_host
from .values import PolicyError, show_duration, show_isolation, show_size

__all__ = [
    "SETTINGS",
    "Origin",
    "Policy",
    "PolicyError",
    "Project",
    "Resolved",
    "add_allowed_host",
    "check_ceiling",
    "find_project",
    "raising",
    "refusal",
    "remedy",
    "resolve",
    "show_duration",
    "show_isolation",
    "show_size",
]
