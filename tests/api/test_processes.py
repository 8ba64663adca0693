"""Commands with a folder, variables and input, and processes that run in the background."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import closing

import pytest

from kernel_provisioner import AsyncSandbox, Sandbox, SandboxError
from kernel_provisioner.errors import Code
from tests.kernels import PATIENCE, eventually


def until(process, wanted):
    seen = ""
    while wanted not in seen:
        more = process.read(PATIENCE)
        assert more, seen
        seen += more
    return seen


def test_a_command_takes_a_folder_variables_and_input(box, sandbox_home):
    box.shell("mkdir -p src")
    result = box.shell("pwd; echo $WORD; cat", cwd="src", env={"WORD": "swordfish"}, stdin="tuna")
    assert result.stdout == f"{box.project}/src\nswordfish\ntuna"
    assert box.shell("echo [$WORD]").stdout == "[]\n"
    assert box.shell("cat", stdin=b"").ok and box.shell("true", stdin=bytes(1 << 20)).ok
    assert box.shell("cat | wc -c", stdin=bytes(5 << 20)).stdout == f"{5 << 20}\n"
    assert box.shell(["echo", "a  b", "$HOME"]).stdout == "a  b $HOME\n"
    assert "absent" in box.shell("true", cwd="absent").error.value
    assert "no-such-program" in box.shell(["no-such-program"]).error.value
    log = (sandbox_home / f"logs/{box.id}.jsonl").read_text()
    assert "swordfish" not in log and "tuna" not in log


def test_pytest_writes_plain_text_unless_colour_is_asked_for(box):
    box.write_file("test_it.py", "def test_it():\n    assert 1 == 2\n")
    result = box.shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest test_it.py", timeout=PATIENCE)
    assert "1 failed" in result.stdout and "\x1b" not in result.stdout
    show = "echo $FORCE_COLOR,$CLICOLOR,$CLICOLOR_FORCE,$TERM"
    assert box.shell(show).stdout == until(box.spawn(show), "\n") == ",,,dumb\n"
    assert box.shell(show, env={"FORCE_COLOR": "1"}).stdout == "1,,,dumb\n"


def test_wrong_arguments_raise_at_once_and_are_named(box):
    before = box.run("1").cell
    for method in (box.shell, box.spawn):
        for name, wrong in [
            ("cwd", 3),
            ("env", ["A=1"]),
            ("env", {"A": 1}),
            ("env", {"A=": ""}),
            ("stdin", 3),
        ]:
            with pytest.raises((TypeError, ValueError), match=name):
                method("true", **{name: wrong})
        for wrong in (None, [], ["echo", 1]):
            with pytest.raises((TypeError, ValueError), match="command"):
                method(wrong)
    for wrong in (0, "1GiB"):
        with pytest.raises((SandboxError, ValueError), match="max_output"):
            box.spawn("true", max_output=wrong)
    assert box.run("1").cell == before + 1
    with pytest.raises(FileNotFoundError, match="absent"):
        box.spawn("true", cwd="absent")
    process = box.spawn("true")
    for name, call in [("timeout", process.wait), ("signal", process.kill), ("data", process.write)]:
        with pytest.raises((TypeError, ValueError, SandboxError), match=name):
            call(-1)


def test_a_process_is_written_to_read_and_waited_for(box):
    process = box.spawn(
        "echo $WORD; while read line; do echo got $line >&2; done; exit 4", env={"WORD": "hi"}
    )
    assert until(process, "\n") == "hi\n"
    assert (process.read(), process.wait(0.05), process.exit_code) == ("", None, None)
    process.write("é".encode()[:1])
    process.write("é".encode()[1:] + b"\n")
    process.close_stdin()
    assert process.wait(PATIENCE) == process.exit_code == 4
    output = process.read()
    assert (output, output.stdout, output.stderr, output.dropped) == ("got é\n", "", "got é\n", 0)
    assert process.read(PATIENCE) == ""
    with pytest.raises(BrokenPipeError):
        process.write("late")
    again = box.processes()[-1]
    assert (again.id, again.exit_code, again.read()) == (process.id, 4, "hi\ngot é\n")
    assert box.process(process.id).command.startswith("echo $WORD")
    counter = box.spawn(["wc", "-c"], stdin=bytes(3 << 20))
    assert (counter.wait(PATIENCE), counter.read()) == (0, f"{3 << 20}\n")


def test_only_the_latest_output_is_kept_and_the_rest_is_counted(box):
    process = box.spawn("head -c 3000000 /dev/zero; echo -n end >&2")
    process.wait(PATIENCE)
    output = process.read()
    assert output.dropped == 3_000_003 - (1 << 20) and output.stdout == "\0" * ((1 << 20) - 3)
    assert output.startswith("[sandbox] 1,951,427 bytes") and output.stderr.endswith("\nend")
    process = box.spawn("seq 1000", max_output=9)
    assert process.wait(PATIENCE) == 0 and process.read().stdout == "999\n1000\n"


def test_kill_reaches_its_children_and_input_that_is_not_read_times_out(box):
    process = box.spawn("trap 'echo term' TERM; (trap '' TERM; exec sleep 600) & echo $!; wait; wait")
    child = int(until(process, "\n"))
    with pytest.raises(TimeoutError, match="took only"):
        process.write(bytes(4 << 20), timeout=0.1)
    process.kill(signal.SIGTERM)
    assert until(process, "\n") == "term\n"
    process.kill()
    assert process.exit_code == -signal.SIGKILL
    eventually(lambda: not box.shell(f"kill -0 {child}").ok)
    process.kill()


def test_a_timeout_spares_a_process_and_what_it_starts_meanwhile(box):
    process = box.spawn("read go; sleep 600 & setsid sleep 600 & echo started; wait -n; echo lost")
    seen = []

    def during_the_cell(_):
        process.write("go\n")
        seen.append(until(process, "started"))
        threading.Thread(target=box.interrupt).start()

    result = box.shell("setsid sleep 600 & echo $!; wait", on_stdout=during_the_cell)
    assert seen and result.error.name == "KeyboardInterrupt"
    assert box.shell("sleep 600", timeout=0.2).error.name == "CellTimeout"
    eventually(lambda: not box.shell(f"kill -0 {int(result.stdout)}").ok)
    assert (process.read(0.2), process.exit_code) == ("", None)
    process.kill()


def test_a_server_is_forwarded_logged_and_gone_after_a_restart(sandbox_home):
    with Sandbox(ports=[8000], env={"FORCE_COLOR": "1"}) as box:
        assert box.processes() == []
        assert box.shell("echo $FORCE_COLOR | tee page").stdout == "1\n"
        server = box.spawn("python -m http.server 8000")
        until(server, "Serving HTTP")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(box.forward(8000).url + "page").read() == b"1\n"
        until(server, "GET /page")
        server.write("hunter2")
        log = (sandbox_home / f"logs/{box.id}.jsonl").read_text()
        assert f"process {server.id}: input of 7 bytes" in log and "hunter2" not in log
        box.restart()
        with pytest.raises(SandboxError, match="no process") as caught:
            server.read()
        assert caught.value.code is Code.NOT_FOUND and box.processes() == []


def test_a_process_outlives_the_caller_that_spawned_it_and_a_pause(sandbox_home):
    worker = (
        "import os, kernel_provisioner as k; box = k.Sandbox(); box.detach()\n"
        "process = box.spawn('echo before; read word; echo $word'); process.read(600)\n"
        "print(box.id, flush=True); os._exit(0)"
    )
    id = subprocess.check_output([sys.executable, "-c", worker], text=True, timeout=PATIENCE).strip()
    with closing(Sandbox.connect(id)) as box:
        (process,) = box.processes()
        box.pause()
        process.write("after\n")
        assert (process.wait(PATIENCE), process.read()) == (0, "before\nafter\n")


def test_a_rewind_brings_a_process_back_and_a_call_resumes_a_paused_sandbox(box):
    process = box.spawn("echo ready; cat")
    until(process, "ready")
    point = box.checkpoint()
    process.write("taken back\n")
    until(process, "taken back")
    process.kill()
    later = box.spawn("cat")
    box.rewind(point)
    assert process.exit_code is None and later.id not in [each.id for each in box.processes()]
    box.pause()
    process.write("again, and for longer\n")
    assert until(process, "\n") == "again, and for longer\n"
    process.kill()


def test_many_waits_hold_up_neither_each_other_nor_a_cell(sandbox_home):
    async def main():
        async with AsyncSandbox() as box:
            process = await box.spawn("cat")
            waits = asyncio.gather(*(process.wait() for _ in range(34)))  # More than a warden takes.
            assert (await box.run("1 + 1")).text == "2"
            other = await box.process(process.id)
            await process.close_stdin()
            assert await waits == [0] * 34
            async with asyncio.timeout(PATIENCE):
                while other.exit_code is None:
                    await asyncio.sleep(0.01)

    before = len(os.listdir("/proc/self/fd"))
    asyncio.run(main())
    assert len(os.listdir("/proc/self/fd")) <= before
