"""Jupyter makes a checkpoint of each file that someone opens."""

import pytest

from kernel_provisioner.undo import Conflict, changes, redo, undo

from .guest import fill, picture

CHECKPOINT = "results/.ipynb_checkpoints/r-checkpoint.txt"


def make_and_open(guest):
    with guest:
        guest.mkdir("results")
        guest.write("results/r.txt", "result")
    fill(guest.project, {CHECKPOINT: "result"})


def test_a_file_that_was_only_opened_is_undone_cleanly_again_and_again(guest):
    start = picture(guest.project)
    make_and_open(guest)
    opened = picture(guest.project)
    assert [change.path for change in changes(guest.store)] == ["results", "results/r.txt"]
    for _ in range(2):
        result = undo(guest.store)
        assert result.complete and len(result.restored) == 2 and picture(guest.project) == start
        assert not undo(guest.store).restored and picture(guest.project) == start
        assert redo(guest.store).complete and picture(guest.project) == opened
    undo(guest.store)
    make_and_open(guest)
    assert undo(guest.store).complete and picture(guest.project) == start


def test_anything_else_among_the_checkpoints_is_a_conflict(guest):
    make_and_open(guest)
    fill(guest.project, {"results/.ipynb_checkpoints/mine-checkpoint.txt": "my only copy"})
    before = picture(guest.project)
    with pytest.raises(Conflict, match=r"mine-checkpoint\.txt"):
        undo(guest.store)
    assert picture(guest.project) == before
    assert not undo(guest.store, force=True).complete
    assert (guest.project / "results/.ipynb_checkpoints/mine-checkpoint.txt").read_text() == "my only copy"


def test_checkpoints_in_a_folder_that_stays_are_not_touched(guest):
    with guest:
        guest.write("data/new.txt", "new")
    fill(guest.project, {"data/.ipynb_checkpoints/new-checkpoint.txt": "new"})
    assert undo(guest.store).complete
    assert (guest.project / "data/.ipynb_checkpoints/new-checkpoint.txt").exists()
