"""A sandbox's disk space: its scratch space, the quota that limits it, and what is kept of its kernel."""
