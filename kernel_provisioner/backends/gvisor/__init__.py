"""The gVisor backend.

runsc runs as the first process of a pid namespace, in a mount namespace that holds the image and the files
gate. So killing one process ends the whole sandbox and drops its mounts, with no help from runsc. Its
parent, the *keeper*, receives gVisor's trace of commands: without the keeper there is no sandbox.
"""

from .backend import Gvisor

__all__ = ["Gvisor"]
