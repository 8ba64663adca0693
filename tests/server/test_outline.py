from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.audit import Filter
from kernel_provisioner.server.outline import Outline, is_row
from kernel_provisioner.server.search import Words
from tests.server.logs import file

START = "cell", {"event": "start", "kind": "execute", "code": "x = 1"}
END = "cell", {"event": "end", "outcome": "ok"}
COMPLETION = "cell", {"event": "start", "kind": "complete", "code": "x."}


def numbered(entries):
    return [
        {"seq": seq, "time": "", "type": type, "cell": cell, **fields}
        for seq, (cell, (type, fields)) in enumerate(entries, 1)
    ]


def test_a_file_counts_once_and_only_in_the_project():
    outline = Outline(Filter())
    records = [START, file("a"), file("a", "write"), file("a", "rename", to="b"), file("b", "chmod")]
    records += [file("/tmp/c", area="scratch"), file(".git/config", verdict="denied"), COMPLETION, END]
    for record in numbered((1, each) for each in records):
        outline.add(record)
    (group,) = outline.since(0)
    assert (group["title"], group["counts"], group["rows"]) == ("x = 1", {"files": 1, "blocked": 1}, 7)


def test_the_headings_of_a_start_and_an_end_have_the_time_of_that_event():
    start, end = (("sandbox", {"event": event}) for event in ("start", "end"))
    allowing, outline = ("policy", {"action": "allow"}), Outline(Filter())
    for record in numbered((None, each) for each in [start, allowing, end, start, allowing, end]):
        outline.add(record | {"time": str(record["seq"])})
    headings = [(group["title"], group["time"]) for group in outline.since(0)]
    assert headings == [("start", "1"), ("end", "3"), ("start", "4"), ("end", "6")]


def test_cells_count_as_undone_while_the_project_is_without_their_changes():
    outline, seen = Outline(Filter()), {}

    def after(cell, kind, fields):
        cursor = outline.seq
        outline.add({"seq": cursor + 1, "time": "", "type": kind, "cell": cell, **fields})
        seen.update((group["cell"], group["undone"]) for group in outline.since(cursor))
        return [cell for cell, undone in seen.items() if undone], outline.can_redo

    def undo(target, outcome="1 taken back, 0 left"):
        return after(None, "policy", {"action": "undo", "detail": f"to before {target}: {outcome}"})

    for cell in (1, 2, 3):
        assert after(cell, *START) == ([], False)
    assert undo("cell 1", "stopped halfway") == ([], False)
    assert undo("cell 1") == ([1, 2, 3], True)
    assert undo("cell 3, forced") == ([3], True)
    assert undo("the last undo") == ([1, 2, 3], True)
    after(4, *START)
    assert undo("the last undo, forced") == ([4], False)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, 1, 2]),
            st.sampled_from([START, END, COMPLETION, file("a"), file("b", verdict="denied")]),
        ),
        max_size=25,
    ),
    st.sampled_from([Filter(), Filter(verdict="denied"), Filter(text="x")]),
    st.sets(st.integers(1, 25)),
)
def test_polling_at_any_moments_gives_the_same_groups(entries, where, moments):
    records, outline, seen, cursor = numbered(entries), Outline(where), {}, 0
    for record in records:
        outline.add(record)
        if record["seq"] in moments or record is records[-1]:
            seen |= {group["first"]: group for group in outline.since(cursor)}
            cursor = outline.seq
    assert seen == {group["first"]: group for group in outline.since(0)}
    assert sum(group["rows"] for group in seen.values()) == sum(
        is_row(each) and where.matches(each) for each in records
    )


def event(name, **fields):
    return None, ("sandbox", {"event": name, **fields})


def saved(id, after_cell, automatic=True):
    return event("checkpoint", checkpoint=id, after_cell=after_cell, automatic=automatic)


def rewound(id, after_cell, outcome="ok"):
    return event("rewind", checkpoint=id, after_cell=after_cell, outcome=outcome, files=1, previous="back")


def outline_of(entries, where=None):
    outline = Outline(where or Filter())
    for record in numbered(entries):
        outline.add(record)
    return outline


def test_each_event_heads_one_group_and_automatic_checkpoints_show_only_in_a_search():
    entries = [event("start"), event("fork"), (1, START), saved("a", 1), (2, START), saved("b", 2, False)]
    entries += [event("detach"), saved("c", 2), rewound("a", 1), saved("d", 2), event("pause")]
    entries += [
        event("end", reason="paused"),
        event("start"),
        event("resume"),
        event("connect"),
        event("end"),
    ]
    groups = outline_of(entries).since(0)
    assert [(each["title"], each["rows"]) for each in groups if each["cell"] is None] == [
        *(("fork", 2), ("checkpoint", 2), ("rewind", 1), ("pause", 2), ("resume", 3), ("end", 1))
    ]
    for words, count in [("automatic checkpoint", 3), ("rewound to after cell 1", 1), ("resumed", 1)]:
        assert sum(each["rows"] for each in outline_of(entries, Words(text=words)).since(0)) == count


def test_ipykernels_arguments_are_found_as_their_row_shows_them():
    (record,) = numbered([event("arguments", arguments=["--ext=mine", "--c=x = 1"])])
    assert Words(text="arguments --ext=mine '--c=x = 1'").matches(record)
    assert not Words(text="sed").matches(record)


def test_cells_count_as_taken_back_while_the_kernel_is_without_them():
    entries = [(1, START), saved("a", 1), (2, START), saved("b", 2), (3, START)]

    def after(*more):
        entries.extend(more)
        outline = outline_of(entries)
        cells = sorted((each for each in outline.since(0) if each["cell"]), key=lambda each: each["cell"])
        assert not outline.can_redo
        assert [each["undone"] for each in cells] == [each["taken_back"] for each in cells]
        return [each["cell"] for each in cells if each["taken_back"]]

    assert after(rewound("a", 1, "failed")) == []
    assert after(saved("back", 3), rewound("a", 1)) == [2, 3]
    assert after((4, START), saved("c", 4), rewound("back", 3)) == [4]
    assert after(rewound("c", 4)) == [2, 3]
    assert after(rewound("b", 2)) == [3, 4]


def test_the_last_checkpoint_is_offered_after_an_end_that_nobody_asked_for():
    def offer(*entries):
        loss = outline_of([event("start"), *entries]).rewinds.loss
        return loss and (loss["reason"], loss["checkpoint"])

    killed, restarted = ([event("end", reason=each), event("start")] for each in ("memory", "shutdown"))
    assert offer(*killed) is None
    assert offer(saved("a", 1), *restarted) is None
    assert offer(saved("a", 1), *restarted, *killed) is None
    assert offer(saved("a", 1), event("start")) == ("lost", "a")
    assert offer(saved("a", 1), *killed, *killed, saved("b", 2)) == ("memory", "a")
    assert offer(saved("a", 1), saved("b", 2), rewound("a", 1), *killed) == ("memory", "a")
    assert offer(saved("a", 1), *killed, rewound("a", 1)) is None
    assert offer(saved("a", 1), *killed, *restarted) is None
