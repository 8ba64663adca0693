"""What one sandbox's methods give back."""

import asyncio
import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest

from kernel_provisioner import FileInfo, Image, SandboxError
from kernel_provisioner.api import calls
from kernel_provisioner.api import history as trail
from kernel_provisioner.audit import LogReader, log_path
from tests.kernels import eventually

FOREVER = "print('began', flush=True)\nwhile True: time.sleep(0.01)"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def test_a_result_has_text_images_and_outputs_that_a_notebook_could_store(box):
    result = box.run(
        "from IPython.display import Image, clear_output\n"
        "print('gone'); clear_output(wait=True)\n"
        "print('a', flush=True); print('b', flush=True)\n"
        "display('old', display_id=True).update('new')\n"
        f"display(Image({PNG!r}))\n"
        "6 * 7"
    )
    assert (result.ok, result.stdout, result.text) == (True, "gone\na\nb\n", "42")
    assert result.images == [Image("image/png", PNG)]
    assert result.outputs[0] == {"output_type": "stream", "name": "stdout", "text": "a\nb\n"}
    assert result.outputs[1]["data"] == {"text/plain": "'new'"}
    cell = nbformat.v4.new_code_cell(outputs=nbformat.from_dict(result.outputs))
    nbformat.validate(nbformat.v4.new_notebook(cells=[cell]))
    assert "Return the number" in box.run("len?").outputs[0]["data"]["text/plain"]


def test_an_exception_is_data(box):
    result = box.run("1 / 0")
    assert (result.ok, result.error.name, result.error.value) == (
        False,
        "ZeroDivisionError",
        "division by zero",
    )
    assert "1 / 0" in result.error.traceback and "\x1b" not in result.error.traceback
    assert box.run("input()").error.name == "StdinNotImplementedError"
    assert (box.run("").ok, box.run("").cell) == (True, None)
    with pytest.raises(SandboxError, match="Put the data into a file"):
        box.run("1," * 3_000_000)


def test_events_are_this_cells_records_and_are_bounded(box, monkeypatch):
    box.run("open('earlier', 'w').close()")
    result = box.run("open('mine', 'w').close()")
    assert {each["cell"] for each in result.events} == {result.cell}
    assert [each.get("event") or each["path"] for each in result.events] == ["start", "mine", "end"]
    monkeypatch.setattr(trail, "MAX_EVENTS", 5)
    result = box.run("for n in range(9): open(f'many{n}', 'w').close()")
    assert len(result.events) == 5 and result.events_cut
    assert not box.run("1").events_cut


def test_a_flood_is_cut_with_a_note(box):
    result = box.shell("head -c 3000000 /dev/zero | tr '\\0' x")
    assert result.exit_code == 0 and 1 << 19 < len(result.stdout) <= 1 << 20
    assert "max_output" in result.stderr


def test_callbacks_run_on_the_callers_thread_while_the_cell_runs(box):
    seen, outputs = [], []

    def on_stdout(text):
        seen.append((text, threading.current_thread()))
        (box.project / "go").touch()

    code = "os.sys.stdout.write('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\n5"
    assert box.run(code, on_stdout=on_stdout, on_output=outputs.append).text == "5"
    assert seen == [("waiting", threading.current_thread())]
    assert [each["output_type"] for each in outputs] == ["stream", "execute_result"]


def test_a_shell_command_has_two_streams_and_an_exit_code(box):
    box.run("os.chdir('/tmp')")
    result = box.shell("sleep 60 & pwd; printf 'é\\xff' >&2; cat; echo '{x} $HOME'; exit 3")
    box.run(f"os.chdir({str(box.project)!r})")
    assert (result.stdout, result.stderr) == (f"{box.project}\n{{x}} $HOME\n", "é\ufffd")
    assert (result.exit_code, result.ok, result.error) == (3, False, None)
    assert box.shell("kill 0").exit_code == -signal.SIGTERM
    assert box.shell("echo \0").error.name == "ValueError"


def test_a_timeout_stops_a_command_and_holds_for_that_call_alone(box):
    result = box.shell("trap '' INT; echo $$ > pid; sleep 60", timeout="1.5s")
    assert (result.error.name, result.exit_code) == ("CellTimeout", None)
    assert [each["limit"] for each in result.events if each["type"] == "limit"] == ["cell_timeout"]
    state = f"/proc/{int(box.read_file('pid'))}/stat"
    assert box.run(f"not os.path.exists({state!r}) or ') Z ' in open({state!r}).read()").text == "True"
    assert box.run("time.sleep(1.6)").ok
    for bad in (0, -1, "soon", float("nan")):
        with pytest.raises(SandboxError, match="timeout: "):
            box.run("1", timeout=bad)


def test_each_way_of_giving_up_stops_the_cell_and_keeps_the_variables(box, sandbox_home):
    box.run("kept = 1")
    result = box.run(FOREVER, on_stdout=lambda _: box.interrupt())
    assert result.error.name == "KeyboardInterrupt" and "survived" in result.error.value
    with pytest.raises(ZeroDivisionError):
        box.run(FOREVER, on_stdout=lambda _: 1 / 0)
    press = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            box.run(
                "print(end='.', flush=True)\nwhile True: time.sleep(0.01)", on_stdout=lambda _: press.start()
            )
    finally:
        signal.signal(signal.SIGINT, before)
    result = box.run("kept")
    assert (result.text, result.stdout) == ("1", "")
    log = LogReader(log_path(sandbox_home, box.id))
    ends = [each["outcome"] for each in log.records() if each["type"] == "cell" and "outcome" in each]
    assert ends[-4:] == ["KeyboardInterrupt"] * 3 + ["ok"]


def test_it_works_from_threads_and_inside_an_event_loop(box):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: box.run(f"print({n}); {n}"), range(12)))
    assert [(each.stdout, each.text) for each in results] == [(f"{n}\n", str(n)) for n in range(12)]
    assert all(each.events[0]["code"].endswith(each.text) for each in results)

    async def as_a_notebook_would():
        return box.run("1 + 1").text

    assert asyncio.run(as_a_notebook_would()) == "2"


def test_files_go_in_and_out_and_are_logged_without_their_contents(box, sandbox_home):
    data, odd = os.urandom(2 << 20), os.fsdecode(b"it's \xff\n.txt")  # More than max_output.
    box.write_file("deep/er/data.bin", data)
    box.write_file(f"deep/{odd}", "the contents")
    box.write_file("/tmp/empty", b"")
    assert box.read_file("deep/er/data.bin") == data == (box.project / "deep/er/data.bin").read_bytes()
    assert box.read_file("/tmp/empty") == b""
    assert box.list_files("deep") == [FileInfo("er", "folder", 0), FileInfo(odd, "file", 12)]
    log = (sandbox_home / f"logs/{box.id}.jsonl").read_text()
    assert f"read_file('{box.project}/deep/er/data.bin'" in log and '"path":"deep/er/data.bin"' in log
    assert "the contents" not in log


def test_file_errors_are_those_of_open(box, monkeypatch):
    box.shell("mkdir folder; echo 12345 > six")
    with pytest.raises(FileNotFoundError, match="absent"):
        box.read_file("absent")
    with pytest.raises(IsADirectoryError):
        box.read_file("folder")
    with pytest.raises(NotADirectoryError):
        box.list_files("six")
    with pytest.raises(OSError, match="Not a regular file"):
        box.read_file("/dev/zero")
    monkeypatch.setattr(calls, "MAX_ENTRIES", 1)
    for too_much in (lambda: box.read_file("six", max_size=5), box.list_files):
        with pytest.raises(OSError) as caught:
            too_much()
        assert caught.value.errno in (errno.EFBIG, errno.E2BIG)


def test_file_methods_reach_nothing_that_the_code_could_not(box, tmp_path):
    outside = tmp_path / "outside.txt"
    outside.write_text("private")
    (box.project / ".env").write_text("private")
    (box.project / "link").symlink_to(outside)
    (box.project / "jupyter-sandbox.toml").write_text("")
    eventually(lambda: FileInfo("link", "link", 0) in box.list_files())
    assert ".env" not in [each.name for each in box.list_files()]
    for name in (".env", "link", outside, os.path.relpath(outside, box.project)):
        with pytest.raises(OSError):
            box.read_file(name)
    for name in (".env", "link", "jupyter-sandbox.toml"):
        with pytest.raises(OSError) as caught:
            box.write_file(name, "changed")
    assert "jupyter-sandbox.toml" in caught.value.__notes__[0]
    assert outside.read_text() == (box.project / ".env").read_text() == "private"


def test_undo_stops_at_a_change_from_outside_and_redo_brings_it_back(box):
    cell = box.run("open('report', 'w').write('theirs')").cell
    (box.project / "report").write_text("mine, and longer")
    with pytest.raises(SandboxError, match="Nothing was touched"):
        box.undo(cell)
    undone = box.undo(cell, force=True)
    assert undone.complete and [each.path for each in undone.restored] == ["report"]
    assert box.diff(cell) == [] and not (box.project / "report").exists()
    box.redo()
    assert box.read_file("report") == b"mine, and longer"


def test_a_call_that_did_not_run_is_no_cell_to_undo(box):
    box.write_file("earlier", "work")
    for method in (box.diff, box.undo):
        with pytest.raises(SandboxError, match="did not run"):
            method(None)  # What `result.cell` then is.
    assert box.read_file("earlier") == b"work"


def test_an_error_and_a_page_are_held_to_max_output(box):
    error = box.run("raise Exception('x' * 3_000_000 + 'end')").error
    for text in (error.value, error.traceback):
        assert len(text) < 1_100_000 and "max_output" in text and text.endswith("end")
    result = box.run("from IPython.core.page import page; page('x' * 3_000_000)")
    assert len(str(result.outputs)) < 1_100_000 and "max_output" in result.stderr
    assert "Docstring" in str(box.run("len?").outputs)
