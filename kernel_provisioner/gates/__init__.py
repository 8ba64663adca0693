"""The gates: all that enters or leaves a sandbox passes one. Each asks the policy and feeds the audit log.

The channels gate runs inside the warden. The files and network gates are processes of their own, so that
neither can hold up the warden's clocks. Each of those has a link to the warden, and ``run(link)`` speaks
*the gates' protocol* on it. Requests are answered in order, by ``done`` or ``failed``:

    attach   here is the descriptor on which the guest will arrive
    claim    here are the policy and the project; until now, share and allow nothing
    cell     cell N is about to start, or (null) has ended: first send all that is pending
    close    send all that is pending, and exit

At any time a gate may send a ``record`` for the audit log, a ``note`` for the cell, or a ``fault``, which
ends the sandbox. Sending blocks, so a flood slows the guest and nothing is dropped.
"""
