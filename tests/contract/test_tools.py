"""The user's identity, settings, data and programs on every backend, from a home with planted secrets."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.gates.files.gate import plant
from tests.gates.files.tracked.repository import git
from tests.kernels import Kernel, kernel_spec, manager_for

SECRET = "planted-s3cr3t"
NAME = 'Åda "A" Love\\lace'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    beside = (
        *(".ssh/id_ed25519", ".config/gh/hosts.yml", ".config/matplotlib/notes", ".local/share/keyrings/a"),
        *(
            ".fonts/.env",
            ".fonts/sign.pem",
            "nltk_data/notes",
            ".cargo/credentials.toml",
            ".cargo/bin/deploy",
        ),
        *(".Renviron", "R/script.R", "spark/conf/spark-defaults.conf", "private/text"),
    )
    plant(home, dict.fromkeys(beside, SECRET))
    settings = {
        ".gitconfig": f"[user]\nname = x\nemail = home@example.org\n[http]\nextraHeader = {SECRET}\n"
        '[includeIf "gitdir:~/work/"]\npath = work.inc\n',
        "work.inc": f"[user]\nname = {json.dumps(NAME, ensure_ascii=False)}\nemail = work@example.org\n"
        f"signingKey = {SECRET}\n",
        ".config/matplotlib/matplotlibrc": f"\ufefflines.linewidth: 7\r\n# {SECRET}\r\n",
        ".config/matplotlib/stylelib/mine.mplstyle": "font.size: 31\n",
        ".odbc.ini": f"[db]\nDriver = SQLite3\nPWD = {SECRET}\n",
        "nltk_data/corpora/words/en": "word",
        "spark/bin/spark-submit": "",
    }
    plant(home, settings)
    (home / ".fonts/link.ttf").symlink_to(home / ".ssh/id_ed25519")
    (home / ".config/matplotlib/stylelib/link.mplstyle").symlink_to(home / ".ssh/id_ed25519")
    (home / ".local/share/fonts").symlink_to(home / ".config")
    (home / "nltk_data/models").symlink_to(home / "private")
    shutil.copy("/bin/echo", home / ".cargo/bin/typst")
    for name, config in (("strict", {"cell_timeout": 5}), ("other", {"python": "/other/python"})):
        spec = kernel_spec(**config) | {"env": {"TOKEN": SECRET}}
        plant(home, {f".local/share/jupyter/kernels/{name}/kernel.json": json.dumps(spec)})
    return home


@pytest.fixture(scope="module")
def kernel(sandbox_home, home):
    (project := home / "work/project").mkdir(parents=True)
    git(project, "init")
    policy = Path.home() / ".jupyter/sandbox.toml"
    places = {"HOME": home, "SPARK_HOME": home / "spark", "TESSDATA_PREFIX": home / "private"}
    environ = os.environ | {name: str(path) for name, path in places.items()}
    kernel = Kernel(manager_for({}), project, env=environ | {"JUPYTER_SANDBOX_POLICY": str(policy)})
    kernel.value("import os, subprocess")
    yield kernel
    kernel.stop()


def shell(kernel, command):
    status, output = kernel.value(f"subprocess.getstatusoutput({'unset FORCE_COLOR; ' + command!r})")
    assert status == 0, output
    return output


def test_git_has_the_name_and_address_for_this_project_and_no_other_setting(kernel):
    shell(kernel, "git commit -q --allow-empty -m one")
    assert (
        git(kernel.project, "log", "--format=%an <%ae> %ce") == f"{NAME} <work@example.org> work@example.org"
    )
    assert shell(kernel, "cd /; git config --list --name-only").split() == ["user.name", "user.email"]


def test_no_planted_secret_enters(kernel, home):
    places = f"{home} /run/sandbox-tools /run/kernel /home/sandbox /etc/gitconfig /proc/self/environ"
    assert shell(kernel, f"grep -RlsD skip {SECRET[:-1]}[{SECRET[-1]}] {places}; true") == ""
    assert shell(kernel, "cat $ODBCINI") == "[db]\nDriver = SQLite3"
    assert shell(kernel, "ls -A ~ $SPARK_HOME").split() == ["/home/sandbox:", f"{home}/spark:", "bin"]


def test_data_and_programs_are_there_read_only_and_are_logged(kernel, home):
    assert shell(kernel, "cat ${NLTK_DATA#*:}/corpora/words/en; typst ' ran'") == "word ran"
    assert kernel.raises(f"open('{home}/nltk_data/corpora/words/en', 'a')") == "PermissionError"
    logged = set(kernel.records("sandbox")[0]["user_files"])
    assert {f"{home}/{each}" for each in (".fonts", ".odbc.ini", ".cargo/bin/typst")} <= logged


def test_the_sandboxed_kernels_start_an_ipykernel_here_unless_their_python_is_another(kernel):
    specs = "from jupyter_client.kernelspec import get_kernel_spec as get\n"
    found = kernel.value(specs + "[get(name).argv[1:3] for name in ('sandboxed-python', 'strict')]")
    assert found == [["-m", "ipykernel_launcher"]] * 2
    assert "another Python" in kernel.value(
        "subprocess.run(get('other').argv, capture_output=True).stderr.decode()"
    )


@pytest.mark.parametrize("library", ["watchdog", "watchfiles"])
def test_a_watcher_notices_the_hosts_edits(kernel, library):
    plant(kernel.project, {f"{library}/deep/a.py": "1"})
    beginnings = {
        "watchdog": "from watchdog.observers import Observer\n"
        "from watchdog.events import FileSystemEventHandler\n"
        "handler, observer = FileSystemEventHandler(), Observer()\n"
        "handler.on_any_event = lambda e: e.is_directory or seen.put((e.event_type, e.src_path))\n"
        "observer.schedule(handler, 'watchdog', recursive=True); observer.start(); stop = observer.stop",
        "watchfiles": "import threading, watchfiles\nevent = threading.Event(); stop = event.set\n"
        "rounds = watchfiles.watch('watchfiles', stop_event=event, rust_timeout=1, yield_on_timeout=True)\n"
        "def follow(): [seen.put((kind.name, path)) for changes in rounds for kind, path in changes]\n"
        "next(rounds); threading.Thread(target=follow).start()",
    }
    kernel.value(f"import queue; seen = queue.Queue()\n{beginnings[library]}")
    path = kernel.project / library / "deep/a.py"
    before = path.stat().st_mtime_ns
    os.utime(path, ns=(before, before // 10**9 * 10**9 + (before + 10**8) % 10**9))  # In the same second.
    kind, named = kernel.value("seen.get()")
    assert kind == "modified" and named.endswith("deep/a.py")
    path.unlink()
    assert kernel.value("seen.get()[0]") == "deleted"
    kernel.value("stop()")
