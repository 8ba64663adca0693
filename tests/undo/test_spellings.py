"""On a Linux disk, names that differ only in their spelling stay apart. tests/deploy has the other disks."""

import os

import pytest

from kernel_provisioner.undo import undo

from .guest import fill, picture


@pytest.mark.parametrize("removed", [["A.txt"], ["a.txt", "A.txt", "DATA", "data"], ["."]])
def test_names_that_other_disks_take_for_one_are_each_restored(guest, removed):
    fill(
        guest.project, {"A.txt": "upper", "a.txt.": "dot", "DATA/b.csv": "other", "\xe9": "1", "e\u0301": "2"}
    )
    os.link(guest.project / "a.txt", guest.project / "A.TXT")
    start = picture(guest.project)
    with guest:
        for name in (
            "a.txt",
            "A.txt",
            "A.TXT",
            "a.txt.",
            "DATA/b.csv",
            "data/b.csv",
            "\xe9",
            "e\u0301",
            "A.Txt",
        ):
            guest.write(name, "changed")
        for name in removed:
            guest.remove_all(name)
    assert undo(guest.store).complete and picture(guest.project) == start
