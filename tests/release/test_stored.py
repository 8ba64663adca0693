"""What earlier releases left on users' disks opens whole today. ``make_fixtures.py`` made these files."""

import csv
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from kernel_provisioner.notebook_marks import Marks
from tests.kernels import PATIENCE
from tests.release.surface import (
    DRAFTS,
    FIXTURES,
    MADE_IN,
    THROWAWAY_SEED,
    as_logged,
    listing,
    parsed,
    pinned,
    policies,
    sandbox,
)

FOLDER = (0o755, None)
BEFORE = {"folder": FOLDER} | {
    name: (0o644, f"{name} as it was\n")
    for name in ("edited.txt", "deleted.txt", "renamed.txt", "run.sh", "folder/inner.txt", "untouched.txt")
}
AFTER = {
    "added.txt": (0o644, "added\n"),
    "edited.txt": (0o644, "edited\n"),
    "link": (0o777, "edited.txt"),
    "moved.txt": (0o644, "renamed.txt as it was\n"),
    "run.sh": (0o755, "run.sh as it was\n"),
    "shelf": FOLDER,
    "shelf/inner.txt": (0o644, "folder/inner.txt as it was\n"),
    "untouched.txt": (0o644, "untouched.txt as it was\n"),
}


class Stored:
    """One release's files, unpacked into a state directory and a project."""

    def __init__(self, folder, root):
        self.folder, self.state, self.project = folder, root / "state", root / "project"
        self.answers = self.read("answers.json")
        self.ended, self.crashed, self.stamped = map(self.answers["ids"].get, ("ended", "crashed", "stamped"))
        for name in ("", "logs", "keys", "undo"):
            (self.state / name).mkdir(0o700)
        for log in (folder / "logs").iterdir():
            shutil.copyfile(log, self.state / "logs" / log.name)
        (self.state / "keys/audit.key").write_bytes(THROWAWAY_SEED)
        self._unpack_undo_store(self.state / "undo" / self.ended)

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def records(self, kernel_id):
        return parsed((self.folder / f"logs/{kernel_id}.jsonl").read_text())

    def _unpack_undo_store(self, store):
        store.mkdir(0o700)
        unpack(self.read("undo/originals.json"), store / "originals")
        unpack(files := self.read("undo/project.json"), self.project)
        journal = (self.folder / "undo/journal").read_text().replace(f"{MADE_IN}/project", str(self.project))
        (store / "journal").write_text(moved(journal, files, self.project))

    def contents(self):
        return {
            str(path.relative_to(self.project)): (
                stat.S_IMODE(path.lstat().st_mode),
                os.readlink(path) if path.is_symlink() else path.read_text() if path.is_file() else None,
            )
            for path in self.project.rglob("*")
        }


def moved(journal, files, project):
    """A copy has other inodes and other ctimes, so its journal gets those and no more."""
    now = {each["inode"]: (each["ctime"], (project / name).lstat()) for name, each in files.items()}

    def number(inode):
        return now[inode][1].st_ino if inode in now else inode + (1 << 62)  # No file can have the latter.

    records = parsed(journal)
    for record in records[1:]:
        if at := {"folder": 1, "range": 2, "left": 2, "resume": 2}.get(record[0]):
            record[at] = number(record[at])
            continue
        for state in [field for field in record if isinstance(field, list)]:
            if state[2] in now and state[6] == now[state[2]][0]:
                state[6] = now[state[2]][1].st_ctime_ns
            state[2] = number(state[2])
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records)


def unpack(files, folder):
    folder.mkdir(0o700, parents=True)
    for name, each in files.items():
        path = folder / name
        if stat.S_ISLNK(each["mode"]):
            path.symlink_to(each["text"])
        else:
            path.mkdir(exist_ok=True) if stat.S_ISDIR(each["mode"]) else path.write_text(each["text"])
            path.chmod(stat.S_IMODE(each["mode"]))
        os.utime(path, ns=(each["mtime"], each["mtime"]), follow_symlinks=False)


@pytest.fixture(params=sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def folder(request, sandbox_home):
    return request.param


@pytest.fixture
def stored(folder, tmp_path, monkeypatch):
    stored = Stored(folder, tmp_path)
    monkeypatch.setenv("JUPYTER_SANDBOX_HOME", str(stored.state))
    return stored


def verdict(*arguments, **options):
    (found,) = listing("audit", "verify", *arguments, **options)
    return found["status"], found["records"], found["head"]


def whole(status, records):
    return status, len(records), records[-1]["hash"]


def test_the_logs_are_listed_as_their_release_listed_them(stored):
    expected = {
        log["id"]: log | {"path": log["path"].replace(f"{MADE_IN}/state", str(stored.state))}
        for log in stored.answers["list"]
    }
    assert pinned({log["id"]: log for log in listing("audit", "list")}, expected) == expected
    assert [expected[each]["state"] for each in (stored.ended, stored.crashed)] == ["closed", "crashed"]


def test_a_log_with_every_type_of_record_is_shown_verified_and_exported(stored):
    records = stored.records(stored.ended)
    assert {each["type"] for each in records} >= {
        *("sandbox", "cell", "exec", "file", "net", "limit", "output", "policy")
    }
    assert listing("audit", "show", stored.ended) == records
    timeline = sandbox("audit", "show", stored.ended)
    shown = ("Cell 9", "rm deleted.txt", "DENIED", "host.internal", "cell_timeout", "script", "revoke")
    assert [text for text in shown if text not in timeline] == []
    assert verdict(stored.ended) == whole("intact", records)
    assert sandbox("audit", "export", stored.ended) == (stored.folder / "export.jsonl").read_text()


def test_a_spreadsheet_keeps_its_columns(stored):
    expected = list(csv.DictReader((stored.folder / "export.csv").read_text().splitlines()))
    rows = list(csv.DictReader(sandbox("audit", "export", stored.ended, "--format=csv").splitlines()))
    assert pinned(rows, expected) == expected


def test_a_log_that_a_crash_left_is_verified_past_its_seal_and_exported(stored):
    records = stored.records(stored.crashed)
    assert stored.read(f"logs/{stored.crashed}.seal")["seq"] <= len(records), "some records are unsigned"
    assert listing("audit", "show", stored.crashed) == records
    assert verdict(stored.crashed) == whole("crashed", records)
    assert parsed(sandbox("audit", "export", stored.crashed))[:-1] == records


def test_an_export_verifies_with_the_public_key_alone(stored, tmp_path):
    export, key = stored.folder / "export.jsonl", stored.folder / "audit.pub"
    assert sandbox("audit", "key") == key.read_text()
    shutil.rmtree(stored.state / "keys")
    records = stored.records(stored.ended)
    assert verdict(export, "--key", key) == whole("intact", records)
    assert listing("audit", "show", export)[: len(records)] == records
    (tmp_path / "edited.jsonl").write_text(export.read_text().replace("rm deleted", "ls deleted"))
    assert verdict(tmp_path / "edited.jsonl", "--key", key, status=1)[0] == "tampered"


def test_a_stamp_verifies_against_its_log_and_against_an_export(stored, tmp_path):
    notebook, export = tmp_path / "result.ipynb", tmp_path / "result.jsonl"
    notebook.write_text(text := (stored.folder / "stamped-notebook.json").read_text())
    assert verdict(notebook) == whole("intact", stored.records(stored.stamped))
    sandbox("audit", "export", stored.stamped, "--output", export)
    notebook.write_text(text.replace("number * 2", "number * 3"))
    assert verdict(notebook, "--log", export, "--key", stored.folder / "audit.pub", status=1)[0] == "tampered"


def test_an_undo_store_gives_the_diff_and_puts_every_file_back(stored):
    assert stored.contents() == AFTER
    assert pinned(listing("diff", stored.ended), stored.answers["diff"]) == stored.answers["diff"]
    undone = {each["path"]: each["restored"] for each in listing("undo", stored.ended)}
    assert undone == {each["path"]: True for each in stored.answers["diff"]}
    assert stored.contents() == BEFORE
    # Today's code has added the undo to the release's log, which still verifies.
    assert verdict(stored.ended)[:2] == ("intact", len(stored.records(stored.ended)) + 1)


def test_an_undo_that_the_release_recorded_is_redone(stored):
    sandbox("undo", stored.ended, "--redo")
    assert stored.contents() == AFTER | {"edited.txt": (0o644, "edited again\n")}


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("*/kept.json")), ids=lambda file: file.parent.name)
def test_staged_changes_ranges_stores_and_marks_are_still_there(sandbox_home, file, tmp_path, monkeypatch):
    stored = Stored(file.parent, tmp_path)
    monkeypatch.setenv("JUPYTER_SANDBOX_HOME", str(stored.state))
    kept = json.loads(file.read_text().replace(f"{MADE_IN}/drafts", str(drafts := tmp_path / "drafts")))
    for name, files in kept["folders"].items():
        unpack(files, tmp_path / name)
    journal = stored.state / "undo" / kept["ranges"] / "journal"
    assert '["range",' in journal.read_text()
    journal.write_text(moved(journal.read_text(), kept["folders"]["drafts"], drafts))

    (store,) = listing("persist", "list")
    assert (store["project"], list(store["sizes"])) == (str(drafts), ["home"])
    assert Path(store["path"], "home/kept.txt").read_text() == "kept\n"
    assert Marks(stored.state).written(f"{MADE_IN}/drafts/marked.ipynb")  # A mark is named for its path.

    sandbox("apply", kept["staged"])
    sandbox("undo", kept["ranges"])
    assert {str(each.relative_to(drafts)): each.read_text() for each in drafts.rglob("*.*")} == {
        "edited.txt": "first\nstaged\n",
        "new/added.txt": "added\n",
        "large.txt": DRAFTS["large.txt"],
    }


def test_gc_drops_an_expired_log_with_its_undo_store(stored):
    for path in stored.state.glob(f"logs/{stored.ended}.*"):
        os.utime(path, (1, 1))
    sandbox("gc", "--images")
    assert stored.ended not in [log["id"] for log in listing("audit", "list")]
    assert not list(stored.state.rglob(f"{stored.ended}*"))


def test_the_policy_files_mean_what_they_meant(folder, tmp_path):
    expected = json.loads((folder / "policy/in-force.json").read_text())
    assert {row["layer"] for row in expected["user"].values()} == {"user"}, "that file has every setting"
    assert pinned(policies(folder / "policy", tmp_path), expected) == expected


def test_a_kernel_starts_from_the_kernelspec_with_all_its_settings(folder, tmp_path, monkeypatch):
    spec = (folder / "kernel.json").read_text()
    spec = spec.replace(f"{MADE_IN}/env", sys.prefix).replace(MADE_IN, str(tmp_path))
    (tmp_path / "data/kernels/pinned").mkdir(parents=True)
    (tmp_path / "data/kernels/pinned/kernel.json").write_text(spec)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "data"))
    monkeypatch.setenv("RELEASE_API_KEY", "a made-up value")
    expected = as_logged(tmp_path)
    manager, client = start_new_kernel(PATIENCE, "pinned", cwd=str(tmp_path / "analysis"))
    try:
        reply = client.execute("import os; assert os.environ['MODE'] == 'test'", reply=True, timeout=PATIENCE)
        assert reply["content"]["status"] == "ok"
        assert pinned(listing("audit", "show", manager.kernel_id)[0]["policy"], expected) == expected
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
