"""`jupyter sandbox run`, with pipes and with a terminal."""

import os
import shlex
import signal
import subprocess
import sys
import termios
import threading
import tty
from contextlib import contextmanager

import pexpect
import pytest

from kernel_provisioner.cli.terminal import write_all
from kernel_provisioner.control import sandboxes
from tests.kernels import PATIENCE, command, eventually

RUN = [sys.executable, "-m", "kernel_provisioner.cli", "run"]


@pytest.fixture(autouse=True)
def here(sandbox_home, project, monkeypatch):
    monkeypatch.chdir(project)


def run(*arguments, **options):
    options = options or {"stdin": subprocess.DEVNULL}
    return subprocess.run([*RUN, *arguments], capture_output=True, timeout=PATIENCE * 2, **options)


def default_signals():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A test run in the background inherits it ignored.


@contextmanager
def started(script, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen([*RUN, "--", "bash", "-c", script], preexec_fn=default_signals, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def terminal(*arguments):
    """An outer shell keeps the terminal open, so that its modes can be read after the command's end."""
    line = f"read go; {shlex.join([*RUN, *arguments])}; echo status=$?.; read go"
    environ = {**os.environ, "TERM": "xterm-made-up"}
    child = pexpect.spawn(
        "/bin/sh",
        ["-c", line],
        timeout=PATIENCE,
        dimensions=(31, 97),
        env=environ,
        preexec_fn=default_signals,
    )
    with child:
        child.usual = termios.tcgetattr(child.child_fd)
        child.sendline()
        yield child


def test_pipes_carry_any_bytes_apart_and_the_status_comes_back():
    data = os.urandom(3 << 20) + b"\x1b]52;c;eA==\a\r\n"
    script = "cat; printf '%s|' \"$@\" >&2; test -t 0 -o -t 1 -o -t 2 || exit 7"
    done = run("--max-output", "1KiB", "--", "sh", "-c", script, "sh", "--a b", b"\xff", input=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (7, True, b"--a b|\xff|")


def test_it_works_in_this_folder_of_the_project_and_is_logged_and_undone(project):
    (project / "part").mkdir()
    (project / "jupyter-sandbox.toml").write_text('protect = ["kept"]\n')
    (project / "part/script").write_text(  # It has no `#!` line.
        "pwd; touch ../made; touch kept; for n in 1 2 3; do echo o$n; echo e$n >&2; done\n"
        "bash -c 'echo > /dev/tcp/other.invalid/443'; kill -TERM $$"
    )
    (project / "part/script").chmod(0o755)
    done = subprocess.run(
        [*RUN, "./script"], cwd="part", input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    notes = "".join(line for line in done.stdout.splitlines() if line.startswith("[sandbox]"))
    own = [line for line in done.stdout.splitlines() if len(line) == 2]
    assert (done.returncode, own) == (128 + signal.SIGTERM, ["o1", "e1", "o2", "e2", "o3", "e3"])
    assert f"{project}/part\n" in done.stdout and "kept" in notes and "other.invalid" in notes
    log = command("audit", "show", "last").stdout
    assert all(word in log for word in ("./script", "touch", "made", "other.invalid"))
    assert (project / "made").exists() and not (project / "part/kept").exists()
    assert command("undo", "last").returncode == 0 and not (project / "made").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["absent"], 127, "absent: not found"),
        (["/dev/null"], 126, "Permission denied"),
        (["--cell-timeout", "0.5s", "sleep", "600"], 124, "cell_timeout of 0.5s"),
        (["sh", "-c", "kill -9 $PPID; sleep 600"], 125, "SandboxLost"),
        (["sh", "-c", "sleep 600 &"], 0, "left running"),
        (["--project", "/", "true"], 125, "cannot be the project"),
        (["--memory", "much", "true"], 125, "memory"),
        ([], 2, "COMMAND"),
    ],
)
def test_each_way_of_ending_has_its_status_and_a_reason(arguments, status, said):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (status, b"") and said in done.stderr.decode()
    assert b"Traceback" not in done.stderr


def test_a_slow_reader_holds_the_command_back_and_a_closed_one_ends_it(project, sandbox_home):
    with started("head -c 100M /dev/zero; echo $? > status") as process:
        process.stdout.read(1)
        (found,) = [each.status for each in sandboxes.running(sandbox_home) if each.id]
        assert (found.cell_left, found.task_left, found.profile) == (None, None, "notebook")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, b"")
    assert (project / "status").read_text() == f"{128 + signal.SIGPIPE}\n"


def test_a_time_limit_holds_though_the_output_never_ends():
    argv = [*RUN, "--cell-timeout", "2s", "head", "-c", "100M", "/dev/zero"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 124


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "wb") as full, started("echo result", stdout=full) as process:
        assert process.wait(PATIENCE) == 125 and b"No space left" in process.stderr.read()


def test_signals_pass_input_that_is_not_read_and_three_interrupts_end_it(sandbox_home):
    script = 'for s in INT USR1; do trap "echo $s" $s; done; echo ready; while :; do sleep 600 & wait; done'
    with open("/dev/zero", "rb") as endless, started(script, stdin=endless) as process:
        assert process.stdout.readline() == b"ready\n"
        for name in ("USR1", "INT"):
            process.send_signal(signal.Signals[f"SIG{name}"])
            assert process.stdout.readline() == f"{name}\n".encode()
        eventually(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert process.returncode in (128 + signal.SIGINT, -signal.SIGINT)  # One may come as it exits.
    assert not [each for each in sandboxes.running(sandbox_home) if each.id]


def test_a_shell_has_a_terminal_of_its_own_with_job_control():
    with terminal("--env", "PS1=in>", "--", "bash", "--norc") as child:

        def say(line, answer):
            child.sendline(line)
            child.expect(answer)
            return child.before

        child.expect("in>")
        assert not termios.tcgetattr(child.child_fd)[3] & (termios.ECHO | termios.ICANON | termios.ISIG)
        say("echo $(stty size) $TERM $FORCE_COLOR$PAGER.", r"31 97 xterm-256color \.\r\n")
        watch = "trap 'stty size' WINCH; echo wait$((1))ng; while :; do sleep 0.05; done"
        say(f"sh -c {shlex.quote(watch)}", "wait1ng")
        child.setwinsize(40, 120)
        child.expect("40 120")
        child.sendintr()
        child.expect("in>")
        say("echo status $?", "status 130")
        say("sh -c 'echo read$((1))ng; read line'", "read1ng")  # gVisor drops a stop that meets an exec.
        child.sendcontrol("z")
        child.expect("Stopped")
        shown = say(r"kill -9 %1; printf '\e]52;c;eA==\a\e[21t\e[?1049h\e[31mred\n'", rb"\x1b\[31mred")
        assert b"\x1b]" not in shown and b"\x1b[21t" not in shown
        say("touch made; wait; exit 5", r"\x1b\[\?1049l")
        for said in ("clipboard", "jupyter sandbox diff", r"status=5\."):
            child.expect(said)
        assert termios.tcgetattr(child.child_fd) == child.usual


@pytest.mark.parametrize("how", ["escape", "killed"])
def test_the_terminal_is_put_back_when_the_command_will_not_stop(how, sandbox_home):
    with terminal("--", "sh", "-c", r"trap '' INT; stty raw; printf '\033[?25lready'; sleep 600") as child:
        child.expect("ready")
        assert termios.tcgetattr(child.child_fd) != child.usual
        if how == "escape":
            answer = b"\x1b[1;1R"  # The command can ask for any number of these, and read none.
            child.send(answer * 500_000 + (b"\x1d" + answer) * 3)
        else:
            with open(f"/proc/{child.pid}/task/{child.pid}/children") as children:
                os.kill(int(children.read()), signal.SIGKILL)
        seen = {child.expect([rb"\x1b\[\?25h", r"status=137\."]) for _ in range(2)}
        assert seen == {0, 1} and termios.tcgetattr(child.child_fd) == child.usual
    eventually(lambda: not [each for each in sandboxes.running(sandbox_home) if each.id])


def test_in_a_pipeline_the_terminal_shows_filtered_output_and_stays_as_it_is():
    script = r"cat; test -t 1 -a ! -t 0 && printf '\033[6n\033]0;title\007\033[1mend\n'"
    line = f"echo piped | {shlex.join([*RUN, 'sh', '-c', script])}"
    assert pexpect.run(shlex.join(["sh", "-c", line]), timeout=PATIENCE) == b"piped\r\n\x1b[1mend\r\n\x1b[m"


def test_a_note_never_lands_inside_a_sequence():
    (master, slave), shown = os.openpty(), b""
    tty.setraw(slave)
    os.set_blocking(slave, False)  # Each write is then cut short when the terminal is full.
    texts = b"\x1b[m" * 100_000, b"]52;" * 100_000
    for text in texts:
        threading.Thread(target=write_all, args=(slave, text), daemon=True).start()
    while len(shown) < sum(map(len, texts)):
        shown += os.read(master, 1 << 16)
    os.close(master)
    os.close(slave)
    assert all(text in shown for text in texts)


def test_the_command_loads_neither_the_whole_api_nor_jupyter():
    code = "import sys, kernel_provisioner.cli.run; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    slow = {
        "kernel_provisioner.api.kernel",
        "kernel_provisioner.undo",
        "cryptography",
        "jupyter_client",
    }
    assert "kernel_provisioner.cli.run" in loaded and not slow & loaded
