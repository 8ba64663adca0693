"""What a microVM's own Linux holds across a checkpoint. tests/contract has what all backends share."""

import json

import pytest

from kernel_provisioner import Sandbox, SandboxError, audit
from tests.kernels import PATIENCE

HOLD = """
import mmap, os, sqlite3, tempfile, zlib
os.makedirs("work/deep"); os.chdir("work/deep")
db = sqlite3.connect("t.db"); db.executescript("create table t(x); insert into t values (1)")
with open("mapped", "wb") as file: file.write(b"saved")
kept = open("mapped", "r+b"); memory = mmap.mmap(kept.fileno(), 0)
with open("../../read", "w") as file: file.write("cached")
reader = os.open("../../read", os.O_RDONLY); os.read(reader, 9)
nameless = tempfile.TemporaryFile(dir=".", buffering=0); nameless.write(b"nameless")
with open("/tmp/note", "w") as file: file.write("scratch")
"""
SPOIL = """
import shutil
memory[:] = b"SPOIL"; memory.flush(); nameless.write(b"!")
os.chdir("../.."); shutil.rmtree("work"); os.remove("/tmp/note"); noise = None
"""
USE = """
db.execute("insert into t values (2)"); db.commit()
seen = bytes(memory), os.pread(reader, 9, 0), os.pread(nameless.fileno(), 99, 0), open("/tmp/note").read()
memory[:1] = b"S"; memory.flush(); os.system("true")
print(*seen, sorted(os.listdir()), zlib.crc32(noise) == checksum)
"""


def run(box, code):
    result = box.run(code)
    assert result.error is None, result.error
    return result.stdout


def test_a_fork_has_the_open_files_and_memory_of_a_save_that_follows_a_failed_one(sandbox_home, project):
    with Sandbox(project=project, cell_timeout=PATIENCE) as box:
        # These pages reach Firecracker's file in a save that fails, and no later save writes them again.
        run(box, f"{HOLD}noise = os.urandom(1 << 20); checksum = zlib.crc32(noise)")
        run(box, "large = tempfile.TemporaryFile(dir='.'); large.truncate(2 << 20)")
        with pytest.raises(SandboxError, match="deleted or replaced but is still open"):
            box.checkpoint()
        run(box, "large.close()")
        point = box.checkpoint()
        run(box, SPOIL)
        (project / "read").write_text("edited")
        with box.fork(point) as fork:
            assert run(fork, USE) == "b'saved' b'edited' b'nameless' scratch ['mapped', 't.db'] True\n"
            assert not (project / "work").exists()
            shown = run(fork, "print(open('mapped').read(), *db.execute('select sum(x) from t'))")
            assert shown == "Saved (3,)\n"
            log = map(json.loads, audit.log_path(sandbox_home, fork.id).read_text().splitlines())
            assert ["true"] in [each["argv"][-1:] for each in log if each["type"] == "exec"]
