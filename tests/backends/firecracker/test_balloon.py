"""When the balloon is used, and that it is always emptied. tests/microvm sees real memory come back."""

import json
import mmap
import random
import socket

import pytest

from kernel_provisioner.backends.firecracker import balloon
from kernel_provisioner.backends.firecracker.balloon import Balloon, Surplus


def last(*looks):
    surplus = Surplus()
    return [surplus.observe(*look) for look in looks][-1]


def test_only_memory_that_stays_free_is_surplus():
    start, full, freed = (0, 4000), (1000, 3000), (1000, 4000)
    assert last(start, full, freed, freed, freed) == 1000
    assert last(start, freed, freed, freed) == 1000, "used and freed between two looks"
    assert last(start, full, freed, freed) == last(start, freed, full, freed, freed) == 0
    assert last(*[(500 * look, 4000 - 500 * max(look - 1, 0)) for look in range(8)]) == 0, "reports that lag"


def test_what_is_out_of_reach_is_not_tried_for_again():
    surplus = Surplus()
    surplus.observe(0, 4000)
    surplus.start_again(300)
    assert [surplus.observe(300, 4000) for _ in range(5)] == [0] * 5
    assert [surplus.observe(800, 4000) for _ in range(3)][-1] == 500


class Guest:
    """Stands for Firecracker's API and its folder in /proc. It has freed 160 of the 200 MiB that it holds."""

    def __init__(self, folder, obeys=True, greed=0, mappings=10):
        self.folder, self.obeys, self.greed = folder, obeys, greed
        self.sizes = []
        (folder / "maps").write_text("\n" * mappings)
        self.call("PATCH", "", {"amount_mib": 0}, 0)

    def call(self, method, path, body, timeout):
        if body:
            self.sizes.append(body["amount_mib"])
        most, size = max(self.sizes) * self.obeys, self.sizes[-1] * self.obeys
        resident = 200 - min(most, 160) + most * self.greed
        (self.folder / "statm").write_text(f"0 {(resident << 20) // mmap.PAGESIZE} 0")
        return json.dumps({"actual_mib": size}).encode()


@pytest.fixture
def figures():
    warden, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with warden, theirs:
        yield warden, theirs


@pytest.mark.parametrize(
    ("guest", "free", "largest", "out_of_reach"),
    [
        ({}, (4000, 4000), 160, 0),
        ({}, (100, 100), 48, 112),
        ({}, (4000, 10), 16, 0),
        ({"greed": 2}, (4000, 4000), 16, 0),
        ({"obeys": False}, (4000, 4000), 16, 160),
        ({"mappings": 50_000}, (4000, 4000), 0, 160),
    ],
    ids=["freed", "little free", "runs short", "allocates", "ignores it", "fragmented"],
)
def test_the_balloon_takes_no_more_than_it_should_and_ends_empty(
    tmp_path, figures, monkeypatch, guest, free, largest, out_of_reach
):
    monkeypatch.setattr(balloon, "_STALL", 0.01)
    guest, (before, meanwhile) = Guest(tmp_path, **guest), free
    figures[0].send(b"%d" % meanwhile)
    assert Balloon(guest, tmp_path, figures[1]).take(160, before) == out_of_reach
    assert (max(guest.sizes), guest.sizes[-1]) == (largest, 0)


def test_no_figures_of_a_guests_break_it_or_leave_it_inflated(tmp_path, figures, monkeypatch):
    chance, largest = random.Random(1), 0

    def lie(_):
        if chance.random() < 0.02:
            raise ConnectionResetError
        return chance.choice([0, 1, 100, 4000, (1 << 32) - 1])

    monkeypatch.setattr(Balloon, "_latest_free", lie)
    figures[0].send(b"0")  # It stays unread, so there is always another figure.
    for _ in range(50):
        guest = Guest(tmp_path)
        guest.fileno = figures[0].fileno
        Balloon(guest, tmp_path, figures[1]).run()
        assert guest.sizes[-1] == 0
        largest = max(largest, *guest.sizes)
    assert largest > 0


@pytest.mark.parametrize("who", ["Firecracker", "the warden"])
def test_it_ends_when_either_side_does(tmp_path, figures, who):
    ours, firecracker = socket.socketpair()
    with ours, firecracker:
        guest = Guest(tmp_path)
        guest.fileno = ours.fileno
        (firecracker if who == "Firecracker" else figures[0]).close()
        Balloon(guest, tmp_path, figures[1]).run()
    assert guest.sizes == [0, 0]
