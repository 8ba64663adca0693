"""Layers are untrusted tar files."""

import gzip
import io
import lzma
import os
import stat
import tarfile
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernel_provisioner.images.oci import filesystem, layers
from kernel_provisioner.images.oci.filesystem import BadImage, FileSystem
from tests.images.samples import digest, file, folder, hard_link, layer, link, member

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def unpack(place, *stack):
    files = FileSystem(place / "contents")
    for each in stack:
        layers.apply(files, io.BufferedReader(io.BytesIO(each)))
    files.write(place / "root")
    return listed(place / "root")


def listed(root):
    """Each file's bytes, each link's target, and None for each folder."""
    found = {}
    for parent, folders, names in os.walk(root):
        for path in (Path(parent, name) for name in (*folders, *names)):
            value = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[str(path.relative_to(root))] = value
    return found


def test_later_layers_replace_and_remove(tmp_path):
    lower = layer(
        *(
            file(name, b"old")
            for name in ("kept/a", "kept/gone", "opaque/deep/old", "was-file", "was-folder/a")
        )
    )
    upper = layer(
        *(folder("kept"), file("kept/.wh.gone"), file("kept/.wh.never-was")),
        *(file("opaque/deep/new", b"new"), file("opaque/.wh..wh..opq")),
        *(folder("was-file"), file("was-folder", b"new")),
        *(file("both", b"new"), file(".wh.both")),
    )
    assert unpack(tmp_path, lower, upper) == {
        **dict.fromkeys(["kept", "opaque", "opaque/deep", "was-file"]),
        **dict.fromkeys(["opaque/deep/new", "was-folder", "both"], b"new"),
        "kept/a": b"old",
    }


def test_an_opaque_folder_in_place_of_a_link_spares_the_links_target(tmp_path):
    lower = layer(file("usr/lib/a", b"a"), link("lib", "usr/lib"))
    found = unpack(tmp_path, lower, layer(folder("lib"), file("lib/.wh..wh..opq")))
    assert (found["lib"], found["usr/lib/a"]) == (None, b"a")


def test_links_lead_where_they_would_in_the_guest(tmp_path):
    members = [folder("usr/lib"), link("lib", "/usr/lib"), link("up", "../../.."), file("lib/a", b"a")]
    found = unpack(tmp_path, layer(*members, file("up/b", b"b"), file("/c", b"c"), hard_link("d", "lib/a")))
    assert [found[name] for name in ("usr/lib/a", "b", "c", "d")] == [b"a", b"b", b"c", b"a"]
    assert (tmp_path / "root/d").samefile(tmp_path / "root/usr/lib/a")


def test_files_keep_their_time_and_lose_their_owner_and_special_powers(tmp_path):
    members = [
        file("setuid", mode=0o6700, uid=7, mtime=1234),
        *(folder("closed", mode=0), file("closed/private", mode=0o600)),
        *(member(f"device{kind[0]}", kind) for kind in (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)),
    ]
    umask = os.umask(0o077)
    try:
        found = unpack(tmp_path, layer(*members))
    finally:
        os.umask(umask)
    modes = {name: stat.S_IMODE((tmp_path / "root" / name).stat().st_mode) for name in found}
    assert modes == {"setuid": 0o755, "closed": 0o755, "closed/private": 0o644}
    status = (tmp_path / "root/setuid").stat()
    assert (status.st_uid, status.st_mtime) == (os.geteuid(), 1234)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress, layers.zstd.compress])
def test_the_digest_is_that_of_the_uncompressed_bytes(tmp_path, compress):
    plain = layer(file("n" * 200, b"a"))
    source = io.BufferedReader(io.BytesIO(compress(plain)))
    assert layers.apply(FileSystem(tmp_path / "contents"), source) == digest(plain)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([file("../outside")], "lead out"),
        ([file("a/../../outside")], "lead out"),
        ([file("a"), hard_link("b", "../a")], "lead out"),
        ([hard_link("b", "/etc/passwd")], "not one of its files"),
        ([folder("a"), hard_link("a/b", "a")], "not one of its files"),
        ([link("a", "a"), file("a/b")], "not a folder"),
        ([file("a"), file("a/b")], "not a folder"),
        ([link(".", "/")], "root is not a folder"),
        ([link("a", "")], "cannot hold"),
        ([file("n" * 256)], "too long"),
        ([file("a/" * 200 + "b")], "too deep"),
        ([file("a", pax_headers={"comment": "x" * layers.MAX_HEADERS})], "headers are too large"),
    ],
)
def test_what_is_refused(tmp_path, members, reason):
    with pytest.raises(BadImage, match=reason):
        unpack(tmp_path, layer(*members))
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("MAX_SIZE", 2500, "unpacks to more than"),
        ("MAX_ENTRIES", 2, "more than 2 files"),
        ("MAX_NAMES", 10, "of names"),
        ("SPARE_DISK", 1 << 62, "no room"),
    ],
)
def test_the_limits_cover_all_layers_together(tmp_path, monkeypatch, limit, value, reason):
    monkeypatch.setattr(filesystem, limit, value)
    with pytest.raises(BadImage, match=reason):
        unpack(tmp_path, *[gzip.compress(layer(file("same", bytes(1000))))] * 3)


def test_endless_padding_is_not_read_to_its_end(tmp_path):
    with pytest.raises(BadImage, match="damaged"):
        unpack(tmp_path, gzip.compress(layer(file("a"))) + gzip.compress(bytes(1 << 20)) * 64)


steps = st.sampled_from(
    ["a", "a", "b", "secret", "outside", ".", ".wh.a", ".wh.secret", ".wh..wh..opq", ".wh.."]
)
names = st.lists(steps, min_size=1, max_size=3).map("/".join)
targets = st.sampled_from(
    ["OUTSIDE", "OUTSIDE/secret", "../outside", "../../outside", "..", "/", "b", "a/.."]
)
entries = st.one_of(
    st.tuples(st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE]), names, st.just("")),
    st.tuples(st.just(tarfile.SYMTYPE), st.sampled_from(["a", "b", "a/b"]), targets),
    st.tuples(st.just(tarfile.LNKTYPE), names, names | targets),
)


@quick
@given(st.lists(st.lists(entries, max_size=4), max_size=3))
@example([[(tarfile.SYMTYPE, "a", "OUTSIDE")], [(tarfile.REGTYPE, "a/secret", "")]])
@example([[(tarfile.SYMTYPE, "a", "../outside")], [(tarfile.REGTYPE, "a/.wh.secret", "")]])
@example([[(tarfile.SYMTYPE, "a", "OUTSIDE"), (tarfile.LNKTYPE, "b", "a/secret")]])
def test_no_layers_read_or_change_what_is_outside(stack):
    with tempfile.TemporaryDirectory() as name:
        place, secret = Path(name), Path(name, "outside/secret")
        secret.parent.mkdir()
        secret.write_bytes(b"secret")
        before = secret.stat()

        def made(kind, name, target):
            target = target.replace("OUTSIDE", str(secret.parent))
            return member(name, kind, target or (b"new" if kind == tarfile.REGTYPE else b""))

        with suppress(BadImage):
            found = unpack(place, *(layer(*(made(*entry) for entry in each)) for each in stack))
            assert b"secret" not in found.values()
        assert set(os.listdir(place)) <= {"outside", "contents", "root"}
        assert os.listdir(secret.parent) == ["secret"]
        assert (secret.stat(), secret.stat().st_ctime_ns) == (before, before.st_ctime_ns)


SPARSE = {"GNU.sparse.map": "0,2,8,2", "GNU.sparse.size": "10", "mtime": "1.5"}
SOUND = layer(file("sparse", b"abcd", pax_headers=SPARSE), link("l", "t" * 120), hard_link("h", "sparse"))
FIELDS = [block + at for block in range(0, 4096, 512) for at in (*range(0, 70), *range(100, 158), 482)]


@quick
@given(
    st.lists(st.tuples(st.sampled_from(FIELDS), st.sampled_from(b"\0\xff\x80 -,=079eSLKxg\n")), max_size=4),
    st.sampled_from([bytes, gzip.compress, partial(lzma.compress, preset=0), layers.zstd.compress]),
    st.none() | st.integers(0, 300),
)
def test_damage_gives_a_message_and_no_other_error(changes, compress, spoilt):
    data = bytearray(SOUND)
    for position, value in changes:
        data[position] = value
    for block in (at for at in range(0, 4096, 512) if SOUND[at + 257 : at + 262] == b"ustar"):
        data[block + 148 : block + 156] = b"%06o\0 " % tarfile.calc_chksums(data[block : block + 512])[0]
    packed = bytearray(compress(data))
    if spoilt is not None:
        packed[spoilt % len(packed)] ^= 0x55
    with tempfile.TemporaryDirectory() as place, suppress(BadImage):
        unpack(Path(place), bytes(packed))


@pytest.mark.parametrize("make", [partial(file, content=b"a"), folder, partial(link, target="t" * 99)])
def test_small_entries_cannot_fill_the_disk(tmp_path, monkeypatch, make):
    def usage(path):
        return SimpleNamespace(free=filesystem.SPARE_DISK + 4096 * (50 - len(listed(tmp_path))))

    monkeypatch.setattr(filesystem, "_DISK_CHECK", 4096 * 10)
    monkeypatch.setattr(filesystem.shutil, "disk_usage", usage)
    with pytest.raises(BadImage, match="no room"):
        unpack(tmp_path, layer(*(make(str(number)) for number in range(100))))
    assert 30 < len(listed(tmp_path)) <= 50
