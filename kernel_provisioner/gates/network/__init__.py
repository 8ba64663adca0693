"""The network gate: the only way out of a sandbox. One process for each sandbox.

- A *destination* is a normalised host and a port. The guest names it; the gate judges, resolves and dials it.
- *Upstream* is the server at a destination, or the proxy on the way to it.
- A connection is *read* when it carries HTTP that the gate parses, *inspected* when the gate ends its TLS to
  do so, and otherwise *opaque*.
- A connection is *held* while a person is asked about it.
- A *placeholder* is what the guest holds in place of a secret.

Invariants:

- Nothing is resolved or dialled before a rule or a person allows it, and what is dialled is the address that
  was judged.
- A connection's record goes to the warden before its first byte goes upstream.
- A secret's value goes only into request headers, over TLS verified for one of that secret's hosts.
- No error, note or record repeats what a server sent, nor a request's query or headers.
- Only the warden's link can change the rules.

`rules`, `sniff`, `secrets`, `mask` and `pip_index` decide, with no I/O on the network; the rest moves bytes.
"""

from .gate import run

__all__ = ["run"]
