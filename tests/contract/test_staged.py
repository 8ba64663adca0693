"""A staged project changes only when a person applies its changes."""

from kernel_provisioner.control import staging
from tests.gates.files.gate import plant, snapshot

CHANGE = """
import mmap, os, shutil
reader = open('a.txt')
with open('a.txt', 'r+b') as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[:1] = b'A'
os.rename('d', 'e'); shutil.copy('e/b.txt', 'c.txt'); os.remove('e/b.txt')
reader.read(), sorted(os.listdir())
"""


def test_changes_are_staged_and_then_applied(start, project, sandbox_home):
    plant(project, {"a.txt": "a\n", "d/b.txt": "b\n"})
    before, kernel = snapshot(project), start(project_mode="staged")
    assert kernel.run(CHANGE).text == "('A\\n', ['a.txt', 'c.txt', 'e'])"
    assert snapshot(project) == before
    staging.apply(sandbox_home, kernel.id, warn=print)
    assert {path: data for path, (_, data) in snapshot(project).items()} == {
        "a.txt": b"A\n",
        "c.txt": b"b\n",
        "e": None,
    }
