"""The routes of a Jupyter server whose kernels run behind a gateway. ``server/gateway.py`` is the other end.

Invariants:

- It imports on any system.
- A request is passed on only after this server's own login and authorizer, and only for a kernel that this
  server started. Nothing of the browser's login goes with it, and nothing of the gateway's comes back.
- An answer is untrusted. It has a bounded size, and reaches the browser only as JSON that was encoded here,
  or as a download.
"""
