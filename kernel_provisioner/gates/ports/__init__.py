"""The ports gate: it lets a person's browser or program reach a web server in the guest. The warden runs it.

- A *forward* is one open port: listeners on the host's loopback, and the *site* that they serve.
- A site has a random *name* under ``localhost`` for browsers, a random loopback *address* for programs whose
  resolver does not know such names, and a *token*.
- The *client* is on the host and the *server* is in the guest. Neither is trusted.

Invariants:

- No byte reaches the guest before its request has shown the token, and the token never reaches the guest.
- A browser gets the guest's content under the site's name alone, and always with our security policy.
- The guest cannot open a forward, nor send anything but the answer to a request.

`site` and `headers` decide, with no I/O; the rest moves bytes.
"""

from .forward import Forward
from .guest import GuestStreams

__all__ = ["Forward", "GuestStreams"]
