"""The supervisor, and the warden that it forks for each sandbox.

The *supervisor* starts by itself for each user, and leaves when idle. A client's connection to it is a
*lease*: a kernel's sandboxes and scratch space last only while it is open. An *order* is all that is needed
to restore a sandbox, and the *pool* holds wardens that have done so and wait. A *claim* binds one to a
project, a policy and a kernel's endpoints; it is used once, so a restart is a new sandbox.

Invariants:

- Every process of a sandbox dies with its warden. The supervisor clears up after a warden that was killed,
  and a warden after a supervisor.
- The supervisor never waits for a guest, and a warden's clocks never wait for a gate.
"""
