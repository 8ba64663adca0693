"""What outlasts a kernel, on every backend: persisted packages and home, writable mounts, a tool's cache."""

import json
import os
import shutil
from pathlib import Path

from tests.gates.files.gate import plant
from tests.kernels import command

LAYER_PACKAGES = "__import__('sysconfig').get_path('purelib', vars={'base': '/opt/sandbox-env'})"


def test_a_later_kernel_finds_what_an_earlier_one_kept(start, project):
    home = Path(os.environ["HOME"])
    plant(home, {"results/.env": "KEY=1", "results/old.txt": "old", "datasets/a.csv": "1"})
    plant(home / ".cache/tool", {"token": "secret", "refs/main": "1", "blobs/big": "x" * 5000})
    settings = {"persist": True, "mounts": ["~/results:rw", "~/datasets", "~/.cache/tool"]}
    try:
        first = start(**settings)
        first.value(
            f"""
import os, pathlib
home = pathlib.Path.home()
pathlib.Path({LAYER_PACKAGES}, 'kept.py').write_text('answer = 42')
(home / 'notes.txt').write_text('kept')
(home / 'results/old.txt').write_text((home / 'datasets/a.csv').read_text())
(home / '.cache/tool/refs/main').write_text('2')
(home / '.cache/tool/blobs/new').write_text((home / '.cache/tool/blobs/big').read_text())
"""
        )
        assert first.raises("(home / 'datasets/b.csv').touch()") == "PermissionError"
        assert first.raises("(home / 'results/.env').read_text()") == "FileNotFoundError"
        for folder in (home, "/home/sandbox"):
            assert first.raises(f"open('{folder}/.cache/tool/token')") == "FileNotFoundError"
        first.stop(now=False)
        assert (home / "results/old.txt").read_text() == "1"
        assert (home / ".cache/tool/refs/main").read_text() == "1"
        assert os.listdir(home / ".cache/tool/blobs") == ["big"]
        assert command("undo", first.id).returncode == 0 and (home / "results/old.txt").read_text() == "old"

        second = start(**settings)
        assert second.value("import kept; kept.answer, open('/home/sandbox/notes.txt').read()") == (
            42,
            "kept",
        )
        listed = [json.loads(line) for line in command("persist", "list", "--json").stdout.splitlines()]
        assert [each["sizes"]["home"] for each in listed if each["project"] == str(project)] == [4]
    finally:
        for name in ("results", "datasets", ".cache/tool"):
            shutil.rmtree(home / name)
