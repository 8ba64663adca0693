"""The rules of the three time limits, on a made-up clock."""

from kernel_provisioner.gates.channels.messages import Message
from kernel_provisioner.gates.channels.requests import Request
from kernel_provisioner.policy import Policy
from kernel_provisioner.warden.clocks import GRACE, IDLE_CPU, MAX_GRACE, Clocks, Lifetime
from kernel_provisioner.warden.starvation import lost_time


def request(msg_type="execute_request", **state):
    return Request("shell", b"client", Message({"msg_id": "1", "msg_type": msg_type}), **state)


def clocks(**settings):
    return Clocks(Policy(**settings), cpus=2, now=0, cpu_seconds=0)


def outcome(trips):
    return [(trip.stop.name, "interrupt" if trip.request else "destroy") for trip in trips]


def test_a_cell_is_interrupted_once_and_destroyed_after_the_grace():
    time, cell = clocks(cell_timeout=10), request()
    assert time.advance(9.9, [cell]) == []
    assert outcome(time.advance(10, [cell])) == [("CellTimeout", "interrupt")]
    cell.waiting = True  # A prompt after the interrupt buys no time.
    assert time.advance(10 + GRACE - 0.1, [cell]) == []
    assert outcome(time.advance(10 + GRACE, [cell])) == [("CellTimeout", "destroy")]
    assert GRACE <= 5


def test_waiting_for_a_person_or_behind_a_comm_does_not_count():
    time, cell = clocks(cell_timeout=10), request(waiting=True)
    time.advance(100, [cell])
    cell.waiting = False
    time.advance(105, [cell, request("comm_msg", busy=True)])
    assert (cell.elapsed, time.task_used) == (0, 5)


def test_a_task_sums_cells_and_only_a_pause_ends_it():
    time = clocks(task_timeout=10, task_gap=60)
    time.advance(6, [request()])
    time.advance(65, [])
    assert outcome(time.advance(69, [request()])) == [("TaskTimeout", "interrupt")]
    time.advance(128, [])
    time.advance(128.1, [request("kernel_info_request")])  # A front end's polling keeps no task open.
    assert time.refusal(request()).name == "TaskTimeout"
    time.advance(129.1, [])
    assert (time.refusal(request()), time.task_used) == (None, 0)


def test_cpu_is_charged_only_above_the_allowance_and_outside_running_cells():
    time = clocks(task_timeout=100)
    time.charge(10, 10 * IDLE_CPU)
    assert time.task_used == 0
    time.advance(10, [])
    time.advance(20, [request()])
    time.charge(20, 10 * IDLE_CPU + 20)
    assert time.task_used == 10


def test_cpu_behind_a_forged_idle_keeps_the_task_open_and_ends_the_sandbox():
    time, trips, second = clocks(task_timeout=100, task_gap=5), [], 0
    while not trips:
        second += 1
        trips = time.advance(second, []) + time.charge(second, second)
    assert outcome(trips) == [("TaskTimeout", "destroy")]
    assert second <= 100 / (1 - IDLE_CPU) + GRACE + 3


def test_neither_a_brief_request_nor_a_blip_after_the_limit_costs_the_variables():
    time = clocks(task_timeout=1)
    time.advance(1, [request()])
    time.advance(10, [])
    time.charge(10, 0)
    time.advance(10.9, [request("kernel_info_request")])
    assert time.charge(11, 1.8) == []
    assert time.charge(11.5, 2.3) == []


def test_limits_that_are_off_never_trip():
    assert clocks(cell_timeout=None, task_timeout=None).advance(1e9, [request()]) == []
    assert Lifetime(None, 0).trip(1e9) is None


def test_the_lifetime_warns_once_and_again_after_more_time_is_granted():
    life = Lifetime(3600, now=0)
    assert life.warning(3299) is None
    assert "in 5m" in life.warning(3300) and life.warning(3301) is None
    life.limit += 3600
    assert life.trip(3600) is None and life.warning(7000)
    assert life.trip(7200).stop.name == "SandboxExpired"


def test_the_grace_leaves_out_the_time_that_a_busy_host_took_up_to_a_bound():
    for lost, end in ((3, GRACE + 3), (1000, MAX_GRACE)):
        time, cell = clocks(cell_timeout=10), request()
        time.advance(10, [cell])
        assert time.advance(10 + end - 0.1, [cell], starved=lambda _, lost=lost: lost) == []
        trips = time.advance(10 + end, [cell], starved=lambda _, lost=lost: lost)
        assert outcome(trips) == [("CellTimeout", "destroy")]


def test_only_time_without_a_cpu_is_lost():
    assert lost_time(passed=4, ran=0, waited=0, silent=0) == 0  # It sleeps.
    assert lost_time(passed=4, ran=1, waited=3, silent=0) == 3
    assert lost_time(passed=4, ran=0, waited=0, silent=4) == 4  # It is swapped out.
    assert lost_time(passed=4, ran=4, waited=400, silent=4) == 0  # Its own threads keep each other waiting.
