"""Which new files in scratch space look like results."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.policy import Policy
from kernel_provisioner.policy.remedies import Remedies
from kernel_provisioner.warden.scratch_notes import ScratchNotes

HOME = "/home/sandbox"


def new_notes(project="/project", **settings):
    Remedies().use()
    return ScratchNotes(Policy(**settings), project, Path("/home/ada"))


def note(notes, *changes):
    for change in changes:
        notes.observe(
            dict(zip(("op", "path", "to"), change, strict=False), area="scratch", verdict="allowed")
        )
    return notes.note()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ([("create", f"{HOME}/notes")], f"{HOME}/notes"),
        ([("create", "/tmp/out/Model.PKL")], "/tmp/out/Model.PKL"),
        ([("create", "/tmp/tmpab12"), ("rename", "/tmp/tmpab12", "/tmp/a.csv")], "/tmp/a.csv"),
        ([("create", "/tmp/d/a.csv"), ("rename", "/tmp/d", "/tmp/e")], "/tmp/e/a.csv"),
        ([("create", f"{HOME}/a.csv"), ("delete", f"{HOME}/a.csv")], None),
        ([("create", f"{HOME}/.cache/a.pkl"), ("create", f"{HOME}/nltk_data/a.csv")], None),
        ([("create", "/tmp/tmpab12/a.csv"), ("create", "/tmp/a.lock"), ("mkdir", f"{HOME}/empty")], None),
    ],
)
def test_a_note_names_only_what_a_person_would_miss(changes, named):
    text = note(new_notes(), *changes)
    assert text.startswith(f"{named!r} is in scratch space") if named else text is None


def test_a_note_on_one_folder_does_not_use_up_anothers():
    notes = new_notes()
    paths = ["/tmp/a.csv", "/tmp/b.csv", f"{HOME}/x/a", f"{HOME}/x/y/b", f"{HOME}/z/a"]
    assert [bool(note(notes, ("create", each))) for each in paths] == [True, False, True, False, True]


def test_a_result_below_home_gets_the_line_that_mounts_its_folder():
    text = note(new_notes(mounts=("/home/ada/data",)), ("create", f"{HOME}/results/a.pkl"))
    assert '`mounts = ["~/data", "~/results:rw"]`' in text
    assert note(new_notes(persist=("home",)), ("create", f"{HOME}/results/a.pkl")) is None


def test_the_first_install_says_how_to_keep_packages():
    install = ("mkdir", "/opt/sandbox-env/lib/python3.11/site-packages/a-1.dist-info")
    notes = new_notes(persist=("home",))
    assert '`persist = ["packages", "home"]`' in note(notes, install) and note(notes, install) is None
    assert note(new_notes(persist=("packages",)), install) is None
    assert "persist" not in note(new_notes(None), install)


paths = st.lists(st.sampled_from([HOME, "/tmp", "/", "..", ".", "a.csv", "\0"])).map("".join) | st.none()


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["create", "rename", "link", "delete", 1]), paths, paths | st.just([]))
    )
)
def test_any_records_from_a_guest_give_a_note_or_none(changes):
    notes = new_notes()
    assert note(notes, *changes) != "" and notes.note() is None
