"""Files and folders as streams, and what a hostile guest's frames can do on the host."""

import errno
import hashlib
import io
import os
import random
import tracemalloc
from contextlib import closing, suppress

import pytest

from kernel_provisioner import SandboxError
from kernel_provisioner.api import archive, calls


def tree(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.is_file() and (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in folder.rglob("*")
    }


def test_a_large_file_moves_both_ways_in_little_memory(box, tmp_path):
    source, block = tmp_path / "large", os.urandom(1 << 20)
    source.write_bytes(b"".join(block[n:] + block[:n] for n in range(70)))
    tracemalloc.start()
    try:
        assert box.upload(source, "/tmp/new/large", timeout="3m").size == 70 << 20
        assert box.download("/tmp/new/large", tmp_path / "back", timeout="3m").files == 1
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert len({hashlib.sha256(path.read_bytes()).digest() for path in (source, tmp_path / "back")}) == 1
    box.shell("rm -r /tmp/new")


def test_read_file_and_write_file_go_on_past_what_one_message_holds(box, monkeypatch):
    monkeypatch.setattr(calls, "MAX_FILE", 5)
    box.write_file("six", "123456")
    assert box.read_file("six") == (box.project / "six").read_bytes() == b"123456"


def test_a_folder_goes_in_comes_out_and_is_undone(box, tmp_path):
    source = tmp_path / "source"
    (source / "deep/empty").mkdir(parents=True)
    (source / os.fsdecode(b"deep/odd \xff\n")).write_bytes(os.urandom(600_000))
    (source / "run.sh").write_text("echo ran")
    (source / "run.sh").chmod(0o755)
    (source / "nothing").touch()
    (source / "deep/link").symlink_to("../run.sh")
    expected = tree(source)
    os.mkfifo(source / "fifo")
    sent = box.upload(source, "copy")
    assert (sent.files, sent.size, sent.skipped) == (3, 600_008, ["fifo"])
    assert tree(box.project / "copy") == expected
    box.shell("cp -a copy /tmp/out; ln -s /etc /tmp/out/etc; ln -s .. /tmp/out/up")
    assert box.download("/tmp/out", tmp_path / "back").skipped == ["etc", "up"]
    assert tree(tmp_path / "back") == expected
    with pytest.raises(FileExistsError, match="destination"):
        box.download("copy", tmp_path / "back")
    box.undo(sent.cell)
    assert not (box.project / "copy").exists()


def test_a_transfer_that_fails_says_why_and_replaces_nothing(box, tmp_path):
    class Broken(io.RawIOBase):
        reads = 0

        def read(self, count):
            self.reads += 1
            return bytes(count) if self.reads < 3 else 1 / 0

    kept = tmp_path / "kept"
    kept.write_text("mine")
    box.shell("mkdir /tmp/many; cd /tmp/many; head -c 900000 /dev/zero | tee a b c > d")
    for path in ("/tmp/many/a", "/tmp/many"):
        with pytest.raises(OSError, match="max_size") as caught:
            box.download(path, kept, max_size=1 << 20 if path == "/tmp/many" else 10)
        assert caught.value.errno == errno.EFBIG
    with pytest.raises(FileNotFoundError, match="absent"):
        box.download("absent", kept)
    with pytest.raises(IsADirectoryError):
        box.download("/tmp/many", io.BytesIO())
    assert tree(tmp_path) == {"kept": (b"mine", False)}
    with pytest.raises(FileNotFoundError, match="absent"):
        box.upload(tmp_path / "absent", "/tmp/many/a")
    with pytest.raises(ZeroDivisionError):
        box.upload(Broken(), "/tmp/many/b")
    with pytest.raises(PermissionError, match=r"jupyter-sandbox\.toml"):
        box.upload(io.BytesIO(bytes(8 << 20)), "jupyter-sandbox.toml")
    for name, call in [
        ("source", lambda: box.upload(b"x", "x")),
        ("destination", lambda: box.download("x", 3)),
    ]:
        with pytest.raises(TypeError, match=name):
            call()
    assert len(box.read_file("/tmp/many/a")) == 900_000


@pytest.mark.parametrize(
    "sent",
    [
        r"frame(b'D'); frame(b'F', b'../escaped'); frame(b'E')",
        r"connection.sendall(b'F\xff\xff\xff\xff')",
        r"frame(b'F'); frame(b'B', b'only half')",
    ],
)
def test_a_kernel_that_sends_something_else_leaves_nothing(box, tmp_path, sent):
    box.run(
        "import _sandbox_kernel.transfer as transfer\n"
        "def send(connection, *_):\n"
        "    transfer.send = real\n"
        "    frame = lambda kind, body=b'': connection.sendall(kind + len(body).to_bytes(4, 'big') + body)\n"
        f"    {sent}\n"
        "real, transfer.send = transfer.send, send"
    )
    with pytest.raises(SandboxError, match=r"cannot be read|was cut"):
        box.download("any", tmp_path / "out")
    assert tree(tmp_path) == {}


def unpack(destination, frames, max_size=1 << 20):
    with closing(archive.Unpacker(str(destination), max_size, "any")) as unpacker:
        for frame in frames:
            unpacker.take(*frame)
        unpacker.finish()


def test_no_frames_write_or_link_outside_the_destination(tmp_path):
    draw, outside, whole = random.Random(7), tmp_path / "outside", 0
    outside.mkdir()
    names = [b"a"] * 5 + [b"b"] * 5 + [b"..", b".", b"", b"outside", b"\0", os.fsencode(outside)]

    def path(choices):
        return b"/".join(draw.choices(choices, k=draw.choice([1, 1, 2, 3])))

    for number in range(400):
        destination = tmp_path / str(number)
        with closing(archive.Unpacker(str(destination), 1 << 20, "any")) as unpacker:
            unpacker.take(b"D", b"")
            for kind in draw.choices([b"D", b"L", b"L", b"F", b"X", b"B", b"S", b"?"], k=25):
                target = b"\0" + path([*names, *[b"..", b"."] * 5]) if kind == b"L" else b""
                with suppress(OSError, SandboxError):  # Going on after a refusal tries far more.
                    unpacker.take(kind, path(names) + target)
            unpacker.finish()
        links = [each for each in destination.rglob("*") if each.is_symlink()]
        whole += len(links)
        assert all(os.path.realpath(each).startswith(str(destination)) for each in links), tree(destination)
    assert whole > 100 and tree(outside) == {} and len(os.listdir(tmp_path)) == 401


def test_a_link_cannot_climb_out_by_way_of_another(tmp_path):
    unpack(tmp_path / "out", [(b"D", b""), (b"D", b"a"), (b"L", b"a/top\0.."), (b"L", b"a/up\0top/..")])
    assert tree(tmp_path / "out") == {"a": False, "a/top": ".."}


def test_names_depth_and_the_disk_are_bounded_like_bytes(tmp_path, monkeypatch):
    with pytest.raises(OSError, match="max_size"):
        unpack(tmp_path / "out", [(b"D", b""), *((b"F", b"%d" % n) for n in range(300))])
    with pytest.raises(OSError, match="folders deep"):
        unpack(tmp_path / "out", [(b"D", b"/".join([b"a"] * n)) for n in range(200)])
    monkeypatch.setattr(archive, "RESERVE", 1 << 60)
    with pytest.raises(OSError, match="of the disk free"):
        unpack(tmp_path / "out", [(b"F", b""), *[(b"B", bytes(archive.MAX_FRAME))] * 100], 1 << 30)
    assert tree(tmp_path) == {}


def test_an_upload_never_empties_its_own_source(box, tmp_path):
    (own := box.project / "own").mkdir()
    (own / "data").write_bytes(data := os.urandom(4 << 20))
    with open(own / "data", "rb") as file:
        for source, path in (own / "data", "own/data"), (file, "own/data"), (own, "own"), (own, "own/copy"):
            with pytest.raises(ValueError, match=r"path: .* is the source itself"):
                box.upload(source, path)
    assert tree(own) == {"data": (data, False)}
    frames = archive.frames_of_path(str(own / "data"))
    next(frames)
    os.truncate(own / "data", 0)
    with pytest.raises(OSError, match="cut short"):
        list(frames)


def test_a_download_into_the_project_is_out_of_the_sandboxes_reach_until_it_is_whole(box):
    with closing(archive.Unpacker(str(box.project / "into/out"), 1 << 20, "any")) as unpacker:
        unpacker.take(b"D", b"")
        (name,) = os.listdir(box.project / "into")
        # This link would lead out of the project once its folder had moved up.
        assert box.shell(f"ln -s ../../.. into/{name}/top/up").exit_code
        unpacker.finish()
    assert tree(box.project / "into") == {"out": False}
