"""The machine's service: sandboxes for users who are not trusted. Nothing here runs as root.

A *caller* is a user who has connected. Each has a supervisor of their own, and so their own wardens, pool and
state directory. Those run as the service's user, and keep the clocks, the audit log and its key. A *deputy*
is a process with the caller's rights and no more, which ``privileged`` makes on request. It does all that
touches the caller's files: it probes their Python, builds and restores the snapshot, and forks the gates.
*Terms* are the defaults, ceilings and quotas of one caller. The *ledger* counts against the quotas. The
*office* serves metrics and forwards audit records.

Invariants:

- Nothing that a client sends is believed. Its policy is parsed again, and held to the service's own ceilings.
- The service's user opens no path that a caller chose, and runs no program that they chose.
- Callers share no snapshot, pool, process or queue, so one's flood stalls only their own supervisor.
- A caller can stop or kill a deputy. So nothing waits for one without a limit, and no clock waits at all.
"""
