"""What the gate keeps of the latest cells stays within its bounds, whatever the kernel sends."""

import random

from kernel_provisioner.gates.channels import replay
from kernel_provisioner.gates.channels.messages import Message


def test_the_latest_cell_is_kept_and_the_sum_is_bounded():
    chance, replays, ids = random.Random(1), replay.Replays(), []
    sizes = [bytes(size) for size in (10, 1 << 16, 3 << 20, 20 << 20)]
    for number in range(3000):
        if not ids or chance.random() < 0.03:
            ids.append(str(number))
            header = {"msg_id": ids[-1], "msg_type": "execute_request"}
            replays.begin(Message(header, metadata={replay.KEEP: "run"}))
            assert replays.find(None).id == ids[-1]
        kind = chance.choice(["stream", "stream", "status", "execute_reply"])
        message = Message({"msg_type": kind}, {"msg_id": ids[-1]})
        if not replays.add(message, chance.choices(sizes, [60, 30, 9, 1])):
            replays.insert(ids[-1], [b"a note"])
        kept = [each for each in map(replays.find, ids) if each]
        assert kept[-1].id == ids[-1] and len(kept) <= replay.MAX_CELLS
        assert sum(len(part) for each in kept for parts in each.messages for part in parts) <= 17 << 20


def test_a_notebooks_cells_are_not_kept():
    replays = replay.Replays()
    replays.begin(Message({"msg_id": "1", "msg_type": "execute_request"}))
    assert replays.find(None) is None
