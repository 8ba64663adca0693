"""The supervisor: it keeps the pool, forks a warden for each sandbox, and cleans up after them.

One starts by itself for each user, and leaves when it is idle. A kernel's sandboxes and scratch space belong
to its *lease*, which ends with its owner's connection, unless it is *detached*. Other clients may *join* a
lease. The *pool* holds wardens that have restored a sandbox and wait for a claim. A *chore* is slow work that
is done in a child process.

- The supervisor cleans up after a warden that was killed, and a warden after a supervisor.
- The supervisor never waits for a guest. It has one thread, so that it can fork.
"""
