"""``python -I -S -B /.sandbox/guest MACHINE``: run the agent on the machine in the module of that name."""

import importlib
import os
import sys

sys.path[0] = os.path.dirname(sys.path[0])

machine = importlib.import_module(f"guest.{sys.argv[1]}").machine()
importlib.import_module("guest.agent").Agent(machine).run()
