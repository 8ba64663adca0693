"""A pytest plugin that leaves out each test which starts a sandbox, apart from those of ``_ON_GVISOR``."""

# Together they use each table of system calls: the trace, scratch space, FUSE, the network and a save.
_ON_GVISOR = (
    "tests/contract/test_isolation.py",
    "tests/backends/gvisor/test_commands.py",
    "tests/gates/files/scratch/test_sandbox.py",
    "tests/contract/test_checkpoints.py",
)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        return "sandbox_home" not in item.fixturenames or item.nodeid.startswith(_ON_GVISOR)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
