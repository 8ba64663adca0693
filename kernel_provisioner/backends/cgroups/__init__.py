"""Limits on memory, CPU and tasks around a whole sandbox, by cgroups v2 or v1.

A *controller* enforces one kind of limit. Each has a *home*: the cgroup that this process was started in,
on whichever version holds that controller. A sandbox's ``Cgroup`` is one folder under each distinct home.
Its *owner* is the process that made it, which stays outside it.

Invariants:

- Sandboxes nest under the home, so every outer limit still applies.
- A limit is either in force, or named in ``weaker`` with the reason, or setting it raised.
- The owner holds a lock on each folder. One whose lock is free is stale, whoever made it.
"""

from .delegation import Report, delegated_command, report
from .folders import destroy, remove_stale
from .group import Cgroup, Usage
from .homes import prepare

__all__ = ["Cgroup", "Report", "Usage", "delegated_command", "destroy", "prepare", "remove_stale", "report"]
