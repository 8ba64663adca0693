"""Makes ``fixtures/VERSION`` with the jupyter-sandbox that is installed beside this interpreter.

Fixtures are never made again or edited: they stand for what users have on their disks. When a release
changes a stored format, add a folder for it and keep the older ones, which ``test_stored.py`` all opens.
Copy the last ``policy`` folder to ``fixtures/VERSION/policy``, and add any new settings to it. Then install
that release with papermill and psutil in ``/tmp/jupyter-sandbox-release/env``, a path that says nothing of
your machine, put runsc on PATH, and run this from the root of the checkout:

    /tmp/jupyter-sandbox-release/env/bin/python tests/release/make_fixtures.py

``fixtures/0.1.0`` was made by commit 5e776d6, before there was a ``kept.json``.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.metadata import version
from pathlib import Path

import nbformat
import papermill
import psutil
from surface import DRAFTS, FIXTURES, MADE_IN, THROWAWAY_SEED, as_options, listing, policies, sandbox

from kernel_provisioner import Sandbox

ROOT, OUT = Path(MADE_IN), FIXTURES / version("jupyter-sandbox")
HOME, STATE, PROJECT = ROOT / "home", ROOT / "state", ROOT / "project"
BEFORE = ("edited.txt", "deleted.txt", "renamed.txt", "run.sh", "folder/inner.txt", "untouched.txt")
PR_SET_CHILD_SUBREAPER = 36
CRASH = """
from kernel_provisioner import Sandbox
box = Sandbox('.')
box.run("import os, threading; threading.Timer(2, os.mkdir, ['late']).start()")
print(box.id, flush=True)
input()
"""


def ended_in_order():
    """One kernel makes each type of record and each kind of change. Its last change is already undone."""
    for name in BEFORE:
        (PROJECT / name).parent.mkdir(parents=True, exist_ok=True)
        (PROJECT / name).write_text(f"{name} as it was\n")
    web = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    host = f"host.internal:{web.server_port}"
    fetch = f"import urllib.request; urllib.request.urlopen('http://{host}/edited.txt').read()"
    with Sandbox(PROJECT, protect=["untouched.txt"]) as box:
        box.run("open('edited.txt', 'w').write('edited\\n'); open('added.txt', 'w').write('added\\n')")
        box.shell("rm deleted.txt; mv renamed.txt moved.txt; chmod 755 run.sh; ln -s edited.txt link")
        box.run("open('untouched.txt', 'w')")
        box.run(fetch)
        box.allow(host)
        assert box.run(fetch).ok
        box.revoke(host)
        box.run("from IPython.display import Javascript; Javascript('1')")
        box.run("import time; time.sleep(60)", timeout=0.5)
        box.restart()
        box.run("import os; os.rename('folder', 'shelf')")
        box.undo(box.run("open('edited.txt', 'w').write('edited again\\n')").cell)
        policy = {"JUPYTER_SANDBOX_POLICY": str(OUT / "policy/user.toml")}
        sandbox("allow", box.id, "saved.example.net", "--save", environ=policy)
        (OUT / "policy/.user.toml.lock").unlink()
    return box.id


def kept():
    """Leaves staged changes, a store of ``persist``, a marked notebook and the ranges of a large file."""
    (drafts := ROOT / "drafts").mkdir()
    for name, text in DRAFTS.items():
        (drafts / name).write_text(text)
    with Sandbox(drafts, persist=["home"], undo_max_size="100KiB") as ranges:  # No room for a whole copy.
        ranges.run("f = open('large.txt', 'r+'); f.seek(20_000); f.write('edited'); f.close()")
        ranges.shell("echo kept > ~/kept.txt; echo {} > marked.ipynb")
    with Sandbox(drafts, project_mode="staged") as staged:
        staged.shell("echo staged >> edited.txt; rm deleted.txt; mkdir new; echo added > new/added.txt")
    folders = ("drafts", f"state/undo/{ranges.id}", "state/staged", "state/persist", "state/notebooks")
    return {"ranges": ranges.id, "staged": staged.id, "folders": {n: described(ROOT / n) for n in folders}}


def crashed():
    """Kills a client with its supervisor and warden, just after a record that no seal covers yet."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    client = subprocess.Popen([sys.executable, "-c", CRASH], text=True, **pipes)
    kernel_id = client.stdout.readline().strip()
    doomed = psutil.Process().children(recursive=True)
    while '"path":"late"' not in (STATE / f"logs/{kernel_id}.jsonl").read_text():
        pass
    for step in (psutil.Process.suspend, psutil.Process.kill):
        for each in doomed:
            with suppress(psutil.NoSuchProcess):
                step(each)
    client.wait()
    return kernel_id


def stamped():
    cells = [nbformat.v4.new_code_cell(code) for code in ("number = 1", "print(number * 2)")]
    cells[0].metadata.tags = ["parameters"]
    language = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=language), "in.ipynb")
    notebook = papermill.execute_notebook(
        "in.ipynb", "out.ipynb", {"number": 21}, kernel_name="sandboxed-python"
    )
    shutil.copy("out.ipynb", OUT / "stamped-notebook.json")  # As .ipynb, ruff would want to format it.
    return notebook.metadata.sandbox["audit_id"]


def described(folder):
    """Git keeps no inode, time or exact mode, and an undo store goes by all three."""
    found = {}
    for path in [folder, *sorted(folder.rglob("*"))]:
        status = path.lstat()
        text = os.readlink(path) if path.is_symlink() else path.read_text() if path.is_file() else None
        times = {"mtime": status.st_mtime_ns, "ctime": status.st_ctime_ns}
        found[str(path.relative_to(folder))] = dict(
            text=text, mode=status.st_mode, inode=status.st_ino, **times
        )
    return found


def save(name, value):
    (OUT / name).write_text(json.dumps(value, indent=1) + "\n")


def main():
    os.umask(0o022)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # The supervisor then stays a descendant.
    for folder in (HOME / ".jupyter", STATE, STATE / "keys", PROJECT, ROOT / "analysis"):
        folder.mkdir(0o700, parents=True)
    (STATE / "keys/audit.key").write_bytes(THROWAWAY_SEED)
    (HOME / ".jupyter/sandbox.toml").write_text('isolation = "gvisor"\npool_size = 0\npreload = "off"\n')
    os.environ.update(HOME=str(HOME), JUPYTER_SANDBOX_HOME=str(STATE))
    os.chdir(PROJECT)
    ids = {"ended": ended_in_order()}
    os.chdir(ROOT / "analysis")
    save("kept.json", kept())
    ids |= {"stamped": stamped(), "crashed": crashed()}

    shutil.copytree(STATE / "logs", OUT / "logs")
    store = STATE / "undo" / ids["ended"]
    (OUT / "undo").mkdir()
    shutil.copy(store / "journal", OUT / "undo/journal")
    save("undo/originals.json", described(store / "originals"))
    save("undo/project.json", described(PROJECT))
    (OUT / "audit.pub").write_text(sandbox("audit", "key"))
    sandbox("audit", "export", ids["ended"], "-o", OUT / "export.jsonl")
    sandbox("audit", "export", ids["ended"], "-o", OUT / "export.csv")
    sandbox("install", "--name=pinned", "--display-name=Pinned", "--python", sys.prefix, *as_options(ROOT))
    shutil.copy(HOME / ".local/share/jupyter/kernels/pinned/kernel.json", OUT)
    save("policy/in-force.json", policies(OUT / "policy", ROOT / "another-home"))
    save(
        "answers.json", {"ids": ids, "list": listing("audit", "list"), "diff": listing("diff", ids["ended"])}
    )
    sandbox("gc")  # This clears away what the crash left.


if __name__ == "__main__":
    main()
