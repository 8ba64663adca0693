"""Backends: boot, snapshot, restore and destroy a sandbox. They know nothing of Jupyter or policy.

A *backend* is one way to isolate. A *machine* is one running sandbox of a backend. The guest reaches the
host only by its control stream and by dialling a *port*, which is a Unix socket in the sandbox's folder.
"""
