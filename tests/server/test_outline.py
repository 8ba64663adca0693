from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.audit import Filter
from kernel_provisioner.server.outline import Outline, is_row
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
