"""``python /.sandbox/guest/kernel FD``: run ipykernel, talking to the agent on the descriptor FD."""

import importlib
import sys
import types

package = sys.modules["_sandbox_kernel"] = types.ModuleType("_sandbox_kernel")
package.__path__ = [sys.path.pop(0)]
importlib.import_module("_sandbox_kernel.app").main(int(sys.argv[1]))
