"""A process that lives long imports all of our modules as it starts.

After an upgrade on disk, a later import would mix two releases in one process.
"""

import ast

from tests.kernels import ROOT

# Commands that soon exit, and modules that import all that they need in one step before they serve.
ALLOWED = {
    *("cli/doctor.py", "cli/gpu.py", "cli/report/__init__.py", "cli/setup.py"),
    *("cli/mcp.py", "papermill_engine.py", "server/__init__.py", "server/lockdown.py"),
}


def _is_ours(node):
    if isinstance(node, ast.ImportFrom):
        return node.level or node.module.startswith("kernel_provisioner")
    return isinstance(node, ast.Import) and node.names[0].name.startswith("kernel_provisioner")


def test_no_function_imports_a_module_of_ours():
    package = ROOT / "kernel_provisioner"
    lazy = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(map(_is_ours, ast.walk(function)))
    }
    assert lazy == ALLOWED
