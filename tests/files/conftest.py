import pytest

from .gate import Gate


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def start(tmp_path, project):
    """Starts gates on one project. Gates of one name are one kernel, restarted."""
    gates = []

    def start(name="kernel", **options):
        gates.append(Gate(tmp_path, name, **options))
        return gates[-1]

    yield start
    for gate in gates:
        gate.stop()


@pytest.fixture
def gate(start):
    """A mounted gate under the default policy."""
    return start().mount().claim()
