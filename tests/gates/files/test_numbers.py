"""The inode numbers that the guest sees."""

import os
import stat

from kernel_provisioner.gates.files import wire
from kernel_provisioner.gates.files.tree import Tree


def test_a_number_that_the_host_uses_again_for_another_kind_of_file_is_a_new_one():
    def number(kind):
        times = dict.fromkeys(("st_atime_ns", "st_mtime_ns", "st_ctime_ns", "st_blocks"), 0)
        status = os.stat_result((kind | 0o644, 77, 1, 1, 0, 0, 0, 0, 0, 0), times)
        return wire.ATTR.unpack(tree.attributes(status))[0]

    tree, kinds = Tree((0, 0)), (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK)
    assert len(set(map(number, kinds))) == len(kinds)


def test_a_listing_gives_the_same_numbers(gate):
    gate.shell("touch file; mkdir folder; ln -s file link")
    with os.scandir(gate.inside) as entries:
        assert [each.inode() == os.lstat(each).st_ino for each in entries] == [True] * 3
