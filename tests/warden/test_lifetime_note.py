from types import SimpleNamespace

from kernel_provisioner.warden import limits
from kernel_provisioner.warden.clocks import Lifetime


def test_a_cell_is_told_what_is_left_as_it_runs(monkeypatch):
    notes, lifetime, cell = [], Lifetime(3600, now=0), SimpleNamespace(shows_output=True)
    gate = SimpleNamespace(running=[], note=notes.append)
    warden = limits.Limits(SimpleNamespace(gate=gate, lifetime=lifetime))

    def at(now, running):
        monkeypatch.setattr(limits, "boot_time", lambda: now)
        gate.running = running
        warden.tell_of_lifetime()

    at(3597, [])
    lifetime.limit += 3600
    at(3598, [cell])
    at(6900, [])
    assert notes == []
    at(7140, [cell])
    at(7141, [cell])
    assert len(notes) == 1 and "(2h) in 60s," in notes[0]
