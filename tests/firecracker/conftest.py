from tests.setup.conftest import command, site

__all__ = ["command", "site"]
