import threading
from pathlib import Path

import pytest

from kernel_provisioner.audit import AuditLog, Filter, LogReader, reader, summaries

from .logs import ID, add, closed_log, crashed_log, fill, lines_of, records_of


def seqs(records):
    return [record["seq"] for record in records]


@pytest.mark.parametrize("torn", [b"", b'{"v":1,"seq":26,"time":"' + b"x" * 900])
@pytest.mark.parametrize("block", [7, 400, 65536])
def test_every_page_is_the_same_slice_as_of_a_list(tmp_path, monkeypatch, block, torn):
    monkeypatch.setattr(reader, "_BLOCK", block)
    log = AuditLog.open(tmp_path, ID, max_size=None)
    for number in range(25):
        log.append("cell", {"code": "x" * (number * 7 % 11) ** 3}, cell=1)
    log.close()
    everything = records_of(log.path)
    add(log.path, torn)
    pages = LogReader(log.path)
    for seq in range(28):
        assert pages.after(seq, 4) == everything[seq : seq + 4]
        assert pages.before(seq, 4) == everything[: max(0, seq - 1)][-4:]
    assert pages.before(limit=100) == everything and pages.damaged == 0


def test_an_empty_log_has_empty_pages(tmp_path):
    pages = LogReader(closed_log(tmp_path, 0))
    assert pages.after() == pages.after(5) == pages.before() == pages.before(5) == []


def test_a_page_is_found_without_reading_the_log(tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    path = closed_log(tmp_path, 40_000)
    pages, before = LogReader(path), bytes_read()
    assert seqs(pages.after(30_000, 2) + pages.before(20_000, 1) + pages.before(limit=1)) == [
        *(30_001, 30_002, 19_999, 40_000)
    ]
    assert bytes_read() - before < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (Filter(cell=1), [1, 2]),
        (Filter(types=("exec",)), [2]),
        (Filter(types=("exec", "net")), [2, 4]),
        (Filter(verdict="denied"), [3, 4]),
        (Filter(verdict="denied", cell=11), [3]),
        (Filter(text="GIT STATUS"), [2]),
        (Filter(text="ÉTÉ"), [3]),
        (Filter(text='"cell":1,'), [4]),
        (Filter(text="host"), []),
    ],
)
def test_filters_go_by_fields_and_not_by_text_that_looks_like_them(tmp_path, where, expected):
    log = AuditLog.open(tmp_path, ID, max_size=None)
    log.append("cell", {"code": '"verdict":"denied"', "x": {"type": "exec", "verdict": "denied"}}, cell=1)
    log.append("exec", {"argv": ["git", "status"]}, cell=1)
    log.append("file", {"path": "été", "verdict": "denied"}, cell=11)
    log.append("net", {"path": '"cell":1,', "verdict": "denied"}, cell=None)
    log.close()
    pages = LogReader(log.path)
    assert seqs(pages.after(where=where)) == seqs(pages.before(where=where)) == expected


@pytest.mark.parametrize("junk", [b"\xff\n", b"[]\n", b'{"v":1,"seq":"x"}\n', b"[" * 5000 + b"\n"])
def test_a_damaged_line_is_counted_and_stepped_over(tmp_path, monkeypatch, junk):
    monkeypatch.setattr(reader, "MAX_LINE", 1000)
    monkeypatch.setattr(reader, "_BLOCK", 100)
    path = closed_log(tmp_path, 6)
    lines = lines_of(path)
    path.write_bytes(b"".join([*lines[:3], junk, *lines[3:]]))
    for read in (LogReader.after, LogReader.before):
        pages = LogReader(path)
        assert seqs(read(pages)) == [1, 2, 3, 4, 5, 6] and pages.damaged
    assert [seqs(pages.after(seq, 1)) for seq in range(6)] == [[seq] for seq in range(1, 7)]


def test_following_goes_through_a_crash_and_a_restart_and_ends_with_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_RESTART_GAP", 0.2)
    path = crashed_log(tmp_path, 1, 0, torn=b'{"v":1,"seq":2,"time":"torn')
    monkeypatch.setattr(reader, "is_live", lambda _: not ended.is_set())
    ended = threading.Event()
    records = LogReader(path).records(follow=True)
    assert next(records)["seq"] == 1

    def restart():
        log = AuditLog.open(tmp_path, ID, max_size=None)
        fill(log, 2)
        log.close()
        ended.set()

    threading.Timer(0.2, restart).start()
    assert list(records) == records_of(path)[1:] and len(lines_of(path)) == 4


def test_summaries_tell_each_logs_state(tmp_path):
    crashed_log(tmp_path)
    closed_log(tmp_path, 2, "closed")
    closed_log(tmp_path, 2, "cut").write_bytes(b"")
    closed_log(tmp_path, 2, "gone").unlink()
    live = AuditLog.open(tmp_path, "live", max_size=None)
    found = {log["id"]: (log["state"], log["records"], log["cells"]) for log in summaries(tmp_path)}
    live.close()
    assert found == {
        ID: ("crashed", 8, 7),
        "closed": ("closed", 2, 1),
        "cut": ("damaged", 0, 1),
        "gone": ("damaged", 0, 0),
        "live": ("live", 0, 0),
    }
