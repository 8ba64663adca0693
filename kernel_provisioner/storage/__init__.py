"""A sandbox's disk space: its scratch space, the quota that limits it, and the mark of a pause."""
