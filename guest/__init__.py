"""The agent: the first process of every sandbox. Standard library only; the host never imports it.

The *agent* is root in the guest. It starts the *kernel* (ipykernel, unprivileged), joins its channels to
the host and does what the warden asks. A *machine* hides how the backends differ. A sandbox's life is
``warm`` (once, before the snapshot), then in each clone ``resume``, in the pool ``rehearse``, and ``claim``.

The host trusts nothing that comes from here: every limit is enforced outside.
"""
