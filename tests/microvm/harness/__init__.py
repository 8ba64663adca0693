"""Runs a command where real Firecracker works: on this machine's KVM, or else in an emulated machine.

    python -m tests.microvm.harness pytest tests/microvm/test_clones.py

*Supplies* are the programs and kernels that this takes; they are fetched once, and nothing is installed.
The *emulated machine* is QEMU in software, whose CPU offers virtualisation to the Linux inside it. It sees
this machine's files at their own paths, cannot change them, has cgroup v2 and has no network card.

After ``--systemd`` the command always runs in an emulated machine, of the kind in ``systemd_machine``.
"""
