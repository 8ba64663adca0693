import pytest

from kernel_provisioner.control import staging
from kernel_provisioner.control.changes import changes_of, patch_of, take_back
from kernel_provisioner.staged import Layer
from tests.gates.files.gate import Gate


class Staged(Gate):
    """A mounted gate, with what a person can do to its kernel. It has no audit log of its own."""

    def start(self, **settings):
        self.layer, self._kernel = Layer(self.state, self.name), (self.state, self.name)
        self.mount().claim(**{"project_mode": "staged"} | settings).cell(1)
        return self

    def diff(self, cell=1, only=False):
        self.cell()
        return {each.path: each.kind for each in changes_of(*self._kernel, cell, only)[0]}

    def patch(self, *paths):
        self.cell()
        return patch_of(*self._kernel, paths=paths or None, warn=pytest.fail)

    def apply(self, *paths, force=False):
        self.cell()
        return staging.apply(*self._kernel, paths or None, force=force, warn=pytest.fail)

    def discard(self):
        return staging.discard(*self._kernel, warn=pytest.fail)

    def undo(self, cell=1, **options):
        self.cell()
        return take_back(*self._kernel, cell, warn=pytest.fail, **options)


@pytest.fixture
def new_gate(tmp_path, project, monkeypatch):
    """Starts gates on one project. Gates of one name are one kernel, restarted."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    gates = []

    def new_gate(name="kernel", **settings):
        gates.append(Staged(tmp_path, name))
        return gates[-1].start(**settings)

    yield new_gate
    for gate in gates:
        gate.stop()
