"""Runs a command on arm64, in an emulated machine: ``python -m tests.arm64 [--16k] COMMAND...``.

gVisor needs a whole machine, so QEMU's emulation of single programs will not do. The machine has Debian 12,
this checkout's dependencies and a copy of the checkout, and no network. Nothing is installed on this one.
"""
