"""The store on disk: what goes in comes out, repeated pages are stored once, and damage is found."""

import os
import random
import stat
from contextlib import closing

import pytest

from kernel_provisioner import SandboxError
from kernel_provisioner.checkpoints import Index, Manifest, Store, pages, read_index, trees
from kernel_provisioner.checkpoints.pages import PAGE, Damaged, PackReader, PackWriter
from kernel_provisioner.protocol.checkpoints import Checkpoint
from kernel_provisioner.warden.automatic_checkpoints import Pace


@pytest.fixture
def store(tmp_path):
    (store := Store(tmp_path / "store")).create()
    return store


def add(store, path, known=(), adopt=False):
    writer = PackWriter(store.packs, known, None)
    with open(path, "rb") as file:
        blob = writer.adopt(path) if adopt else writer.add(file.fileno())
    writer.finish()
    return blob, writer.added


def contents(store, blob):
    with closing(PackReader(store.packs)) as reader, open(store.folder / "out", "w+b") as file:
        reader.write(blob, file.fileno())
        return file.read()


def scribble(path, rng):
    """Pieces of zeros, noise and repeats, with holes between them."""
    with open(path, "r+b" if path.exists() else "wb") as file:
        for _ in range(rng.randrange(6)):
            file.seek(rng.randrange(600) * rng.choice((1, PAGE)))
            size = rng.choice((1, PAGE - 1, PAGE, 3 * PAGE + 5, 300 * PAGE))
            file.write(rng.choice((bytes(size), b"x" * size, rng.randbytes(size))))
        if rng.random() < 0.3:
            file.truncate(rng.randrange(700 * PAGE))


@pytest.mark.parametrize("seed", range(12))
def test_any_file_comes_back_whichever_others_are_dropped(store, tmp_path, seed):
    rng, path, kept, last = random.Random(seed), tmp_path / "file", [], []
    for _ in range(5):
        scribble(path, rng)
        data, adopt = path.read_bytes(), rng.random() < 0.3
        blob, _ = add(store, path, last, adopt)
        if adopt:
            path.write_bytes(data)
        kept, last = [*rng.sample(kept, max(0, len(kept) - rng.randrange(2))), (blob, data)], [blob]
        pages.sweep(store.packs, (blob for blob, _ in kept))
        assert all(contents(store, blob) == data for blob, data in kept)


def test_pages_that_only_moved_take_no_space_and_dropped_ones_are_freed(store, tmp_path):
    path, data = tmp_path / "file", os.urandom(1000 * PAGE)
    path.write_bytes(data)
    first, added = add(store, path, adopt=True)
    assert added == len(data)
    path.write_bytes(os.urandom(PAGE) + bytes(50 * PAGE) + data[: 100 * PAGE])
    second, added = add(store, path, [first])
    assert added == PAGE
    pages.sweep(store.packs, [second])
    assert store.size() < 120 * PAGE and contents(store, second) == path.read_bytes()


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_is_found(store, tmp_path, harm):
    (tmp_path / "file").write_bytes(os.urandom(3 * PAGE))
    blob, _ = add(store, tmp_path / "file")
    data = (pack := store.packs / "1").read_bytes()
    pack.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if harm == "flip" else b""))
    if harm == "remove":
        pack.unlink()
    with pytest.raises(Damaged):
        contents(store, blob)


def describe(root):
    found, inodes = {}, {}
    for path in sorted(root.rglob("*")):
        status = path.lstat()
        body = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
        found[path.relative_to(root)] = (
            *(status.st_mode, status.st_mtime_ns, body),
            inodes.setdefault(status.st_ino, len(inodes)),
        )
    return found


def meddle(root, rng, outside):
    names = ["a", "b", "line\nbreak", os.fsdecode(b"\xff")]
    for _ in range(25):
        folders = [root, *(each for each in root.rglob("*") if each.is_dir() and not each.is_symlink())]
        one, other = (rng.choice(folders) / rng.choice(names) for _ in range(2))
        steps = [
            lambda one, other: one.is_symlink() or one.is_fifo() or one.write_bytes(rng.randbytes(5000)),
            lambda one, other: one.mkdir(),
            lambda one, other: one.symlink_to(outside),
            lambda one, other: one.is_symlink() or os.link(one, other),
            lambda one, other: one.rename(other),
            lambda one, other: one.unlink(),
            lambda one, other: os.mkfifo(one),
            lambda one, other: one.is_symlink() or one.chmod(rng.choice((0o700, 0o755))),
        ]
        try:
            rng.choice(steps)(one, other)
        except OSError:
            continue


@pytest.mark.parametrize("seed", range(25))
def test_any_tree_comes_back_over_any_other_and_no_link_is_followed(store, tmp_path, seed):
    rng, (root, outside) = random.Random(seed), (tmp_path / "root", tmp_path / "outside")
    for each in (root, outside):
        each.mkdir()
    (outside / "a").write_text("private")
    untouched, saved = describe(outside), []
    for _ in range(3):
        meddle(root, rng, outside)
        writer = PackWriter(store.packs, (), None)
        saved.append((trees.capture(root, writer, saved[-1][0] if saved else [], ()), describe(root)))
        writer.finish()
    for entries, expected in rng.choices(saved, k=4):
        with closing(PackReader(store.packs)) as reader:
            trees.put_back(root, entries, reader)
        assert describe(root) == expected
    assert describe(outside) == untouched
    assert not any(b"private" in pack.read_bytes() for pack in store.packs.iterdir())


def test_a_tree_has_a_greatest_depth(store, tmp_path):
    (tmp_path / "root" / "/".join("d" * (trees.MAX_DEPTH + 1))).mkdir(parents=True)
    with pytest.raises(SandboxError, match="nested too deeply"):
        trees.capture(tmp_path / "root", PackWriter(store.packs, (), None), [], ())


def save(store, tmp_path, name, size, automatic, time=0.0):
    (tmp_path / "file").write_bytes(os.urandom(size * PAGE))
    blob, added = add(store, tmp_path / "file")
    with store.changing() as index:
        manifest = Manifest({"memory": blob}, {}, b"", "", [], b"")
        store.add(index, Checkpoint(name, 1, None, added, time, automatic), manifest)


def test_thinning_drops_only_automatic_ones_and_only_if_that_is_enough(store, tmp_path):
    for number, automatic in enumerate((True, False, True, True)):
        save(store, tmp_path, str(number), 100, automatic, number)
    with store.changing() as index:
        assert not store.thin(index, 150 * PAGE, {"3"})
        assert len(index.listed) == 4
        assert store.thin(index, 250 * PAGE, {"3"})
    assert [each.id for each in read_index(store.folder).checkpoints] == ["1", "3"]
    assert store.size() <= 250 * PAGE


def test_old_checkpoints_are_kept_further_apart(store):
    index = Index()
    for minute in range(200):
        store.add(
            index,
            Checkpoint(str(minute), 1, None, 0, minute * 60.0, True),
            Manifest({}, {}, b"", "", [], b""),
        )
        if len(index.listed) > 12:
            index.remove(index.least_missed(minute * 60.0, set()))
    minutes = [int(each.id) for each in index.checkpoints]
    assert (minutes[0], minutes[-2:]) == (0, [198, 199])
    assert minutes[1] - minutes[0] > 20 and sum(each > 180 for each in minutes) >= 5


def test_another_format_is_refused(store):
    (store.folder / "index").write_text('{"format": 2, "listed": "anything"}')
    with pytest.raises(SandboxError, match="Another release"):
        read_index(store.folder)


def test_a_slow_save_stops_automatic_ones_for_a_while_and_a_large_one_for_good():
    pace = Pace()
    assert pace.allows(200 << 20)
    pace.took(2.0, 200 << 20)
    answers = [pace.allows(200 << 20) for _ in range(20)]
    assert not answers[0] and answers[-1]
    assert not any(pace.allows(2 << 30) for _ in range(50))
