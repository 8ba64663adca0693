"""A real Jupyter server under a base URL, with the extension as the install has enabled it."""

import pytest

from tests.server.jupyter import Server


@pytest.fixture(scope="package")
def server(sandbox_home, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    yield server
    server.stop()
