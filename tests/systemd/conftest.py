import pytest

from tests.systemd import machine


@pytest.fixture(scope="session", autouse=True)
def _prepared():
    machine.prepare()
