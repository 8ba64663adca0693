"""``doctor --report``."""

import getpass
import json
import os
import platform
import random
import signal
import string
import tempfile
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kernel_provisioner.cli import doctor, main
from kernel_provisioner.cli.report import backends, essentials, starts
from kernel_provisioner.cli.report.public_text import PublicText
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.policy import places

NAME = "jupyter-sandbox-report.json"
PRIVATE = (
    *("/home/zqmarker/thesis", "C:\\Users\\zqmarker", "~/zqmarker", "zqmarker@corp.example", "sk-zqmarker12"),
    *("github.com", "db.internal:5432", "192.0.2.7", "[2001:db8::7]:443", "02:42:ac:11:00:02", "123456"),
    *("GPU-8f6c1e2a-0b1d-4e5f-9a7b-3c2d1e0f4a5b", "KEY=value", "zqmarker", "zürich"),
)


def steps(path):
    return {(each["part"], each["check"]): each for each in json.loads(path.read_text())["steps"]}


def test_a_report_tries_and_times_a_backend_and_leaves_one_file(sandbox_home, tmp_path, monkeypatch):
    work, temporary = tmp_path / "zqmarker-work", tmp_path / "zqmarker-tmp"
    for folder in (work, temporary):
        folder.mkdir()
    # No kernel could start with these, so the report's own must not read them.
    (tmp_path / "own.toml").write_text('allow_hosts = ["zqmarker.example"]\nzqmarker = 1')
    monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(tmp_path / "own.toml"))
    (tmp_path / "startup.py").write_text(f"open({str(work / 'started')!r}, 'w').close()")
    monkeypatch.setenv("PYTHONSTARTUP", str(tmp_path / "startup.py"))
    monkeypatch.chdir(work)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(backends, "_BACKENDS", ("gvisor", "microvm"))
    monkeypatch.setattr(starts, "_ROUNDS", 1)
    # With these defaults, one snapshot serves the essentials and the figures.
    (tmp_path / "admin.toml").write_text('[defaults]\nmemory = "512MiB"\ncpus = 1\npreload = "off"')
    monkeypatch.setattr(places, "ADMIN_FILE", tmp_path / "admin.toml")
    monkeypatch.setattr(doctor, "_CHECKS", {name: doctor._CHECKS[name] for name in ("state", "policy")})
    kept = ("*", "logs/*", "undo/*", "snapshots/*")
    before = dict(os.environ), {path for each in kept for path in sandbox_home.glob(each)}

    result = CliRunner().invoke(main, ["doctor", "--report"], catch_exceptions=False)

    found, text = steps(work / NAME), (work / NAME).read_text()
    assert [key for key, each in found.items() if each["status"] == "fail"] == [("doctor", "policy")], text
    passed = {check for (part, check), each in found.items() if (part, each["status"]) == ("gvisor", "ok")}
    assert passed >= {
        "isolation",
        "network",
        "undo",
        "memory given back",
        "checkpoint and rewind",
        "audit log",
    }
    for key in (("gvisor", "start with the pool empty"), ("plain", "start of ipykernel")):
        assert found[key]["figures"]["median_ms"] > 0
    assert found["microvm", "start"]["status"] == "warn" and json.loads(text)["finished"]
    assert "zqmarker" in result.stdout and "zqmarker" not in text and "/tmp" not in text
    assert os.listdir(work) == [NAME] and not os.listdir(temporary)
    assert (dict(os.environ), {path for each in kept for path in sandbox_home.glob(each)}) == before


def test_a_report_of_failures_is_written_beside_the_last_with_nothing_private(command, tmp_path, monkeypatch):
    def refuses(*_):
        raise SandboxError(f"Cannot write in {' or '.join(PRIVATE)}: Permission denied.")

    def crashes(_):
        raise KeyError("zqmarker")

    monkeypatch.setattr(doctor, "_CHECKS", {"state": refuses, "gpu": crashes})
    monkeypatch.setattr(backends, "_obstacle", lambda _: None)
    monkeypatch.setattr(essentials, "Sandbox", lambda *_, **__: refuses())
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-zqmarker")
    monkeypatch.setattr(
        platform, "freedesktop_os_release", lambda: {"ID": "zqmarker", "VERSION_ID": "zqmarker"}
    )
    work = tmp_path / "home/work"
    (work / NAME).symlink_to(tmp_path / "elsewhere")

    assert command("doctor", "--report").exit_code == 1

    path = work / "jupyter-sandbox-report-2.json"
    found = steps(path)
    assert not (tmp_path / "elsewhere").exists()
    assert not [each for each in PRIVATE if json.dumps(each)[1:-1] in path.read_text()]
    for key in (("doctor", "state"), ("microvm", "start")):
        assert found[key]["status"] == "fail" and found[key]["text"].endswith("Permission denied.")
    assert found["doctor", "doctor"]["text"].startswith("KeyError: '...' (at ")


@pytest.mark.parametrize("checks", [("sandbox",), ("policy", "gpu")])
def test_settings_that_are_plain_words_stay_out(command, tmp_path, monkeypatch, checks):
    def refuses(_):
        raise SandboxError("The secret GITHUB_TOKEN cannot be read from /data/my account password file.")

    monkeypatch.setattr(doctor, "_CHECKS", dict.fromkeys(checks, refuses))
    monkeypatch.setattr(backends, "_BACKENDS", ())
    assert "account password" in " ".join(command("doctor", "--report").stdout.split())
    found = steps(tmp_path / "home/work" / NAME)
    assert {(found["doctor", name]["status"], found["doctor", name]["text"]) for name in checks} == {
        ("fail", "")
    }


def test_a_folder_with_spaces_in_its_name_goes_whole(monkeypatch):
    monkeypatch.setenv("JUPYTER_SANDBOX_HOME", "/data/x/../my secret state")
    public = PublicText()
    assert public("/data/my secret state has 9GiB free.") == "... has 9GiB free."
    assert public("Cannot run /data/a private account 2/bin/python: Permission denied.") == (
        "Cannot run ...: Permission denied."
    )
    assert public("Cannot link /a to /b or open `/dev/kvm`.") == "Cannot link ... to ... or open `/dev/kvm`."


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_report_keeps_its_steps_and_cleans_up(command, tmp_path, monkeypatch, request, ending):
    def interrupted(*_):
        signal.getsignal(ending)(ending, None)

    previous = signal.signal(ending, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(ending, previous))
    monkeypatch.setattr(doctor, "_CHECKS", {"state": doctor._CHECKS["state"]})
    monkeypatch.setattr(backends, "_obstacle", interrupted)
    assert command("doctor", "--report").exit_code == 1
    report = json.loads((tmp_path / "home/work" / NAME).read_text())
    assert not report["finished"] and [each["check"] for each in report["steps"]] == ["state"]
    assert not os.listdir(tmp_path / "state")


def test_a_name_or_a_value_goes_even_if_it_is_a_plain_word(monkeypatch):
    sentence = "The warden of the supervisor has a clock of 30 s, with Firecracker 1.12.1 (`/dev/kvm`)."
    assert PublicText()(sentence) == sentence
    monkeypatch.setattr(getpass, "getuser", lambda: "warden")
    monkeypatch.setattr(platform, "node", lambda: "supervisor.example")
    monkeypatch.setenv("PASSWORD", "a clock")
    public = PublicText()
    assert public(sentence).startswith("The ... of the ... has ... of 30 s")
    chance = random.Random(1)
    for _ in range(2000):
        secret = "".join(chance.choices(string.ascii_letters + string.digits, k=12))
        around = ["".join(chance.choices(string.printable + "\0é", k=chance.randrange(4))) for _ in "ab"]
        assert secret not in public(secret.join(around))


def test_a_network_that_only_denies_does_not_pass(project):
    def refuses(_):
        raise SandboxError("The network gate has ended.")

    box = SimpleNamespace(run=lambda _: SimpleNamespace(text="False", error=None), allow=refuses)
    with pytest.raises(essentials._NotTried, match="network gate"):
        essentials._Trial(box, project).network()


@pytest.mark.parametrize("check", ["isolation", "protection", "network", "undo", "restart"])
def test_the_essentials_fail_without_a_sandbox(project, monkeypatch, check):
    names = {}

    def run(code):
        *statements, last = code.replace("/tmp/", f"{project}/").split("\n")
        try:
            expression = compile(last, "", "eval")
        except SyntaxError:
            statements, expression = [*statements, last], "None"
        exec("\n".join(statements), names)
        return SimpleNamespace(text=repr(eval(expression, names)), error=None, cell=1)

    (project / ".bashrc").write_text("protected")
    monkeypatch.chdir(project)
    monkeypatch.setenv(essentials.VARIABLE, "marker")
    monkeypatch.setattr(essentials._Trial, "_need_writes", lambda _: None)
    nothing = SimpleNamespace(run=run, undo=lambda _: None, restart=lambda: None)
    with pytest.raises(SandboxError, match=r"^A cell (sees|may|reached)|not undone|outlasted"):
        getattr(essentials._Trial(nothing, project), check)()
