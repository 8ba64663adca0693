"""The Firecracker backend: each sandbox is a microVM with a Linux of its own.

The *VMM* is one Firecracker process, which runs one microVM. It lives in a *jail*: an empty root with only
the files that it needs, no network, no other process in sight and no privilege. The *VMM monitor* is its
ancestor outside the jail, and exits when nothing of the jail runs any more. The *trial* is a real boot
and restore, which show whether microVMs work on this machine.

Invariants:

- A microVM has read-only layers, a scratch disk, a balloon and vsock. It has no network device.
- The host never reads a scratch disk as a file system, since the guest has written it.
- Nothing in a jail can write to a snapshot or a layer: clones share their pages.
- A VMM dies with the process that started it.
"""

from .backend import Firecracker, lower_default
from .trial import has_balloon, known_obstacle, kvm_obstacle, refusal, run_trial

__all__ = [
    "Firecracker",
    "has_balloon",
    "known_obstacle",
    "kvm_obstacle",
    "lower_default",
    "refusal",
    "run_trial",
]
