"""The MCP server's tools for files, processes and checkpoints, its progress and its structured results."""

import asyncio

import pytest

from kernel_provisioner.control import checkpoints, sandboxes
from tests.cli.test_mcp import PNG, call, connect, status
from tests.kernels import command, eventually

pytestmark = pytest.mark.usefixtures("sandbox_home")


async def fields(session, tool, **arguments):
    """The client checks these against the tool's output schema."""
    return (await session.call_tool(tool, arguments)).structured_content


async def refusal(session, tool, **arguments):
    text, failed = await call(session, tool, **arguments)
    assert failed, text
    return text


async def use_files(session, project, outside):
    text = '{"a": 1}\ntwo\ntwo\n'
    assert await fields(session, "write_file", path="src/a", text=text) == {"path": "src/a", "size": 17}
    assert await call(session, "read_file", path="src/a") == (text, False)
    assert (await call(session, "show_changes", last_call=True))[0].startswith("added src")
    for old, reason in ("two", "more than once"), ("three", "not in the file"), ("", "old_text"):
        assert reason in await refusal(session, "edit_file", path="src/a", old_text=old, new_text="2")
    assert (project / "src/a").read_text() == text
    edited = await fields(session, "edit_file", path="src/a", old_text="two", new_text="2", replace_all=True)
    assert edited["replacements"] == 2
    changed = await fields(session, "show_changes", last_call=True)
    assert changed["changes"] == [{"path": "src/a", "kind": "modified", "moved_from": None}]
    assert "-two\n+2\n" in changed["diff"]

    # Edits that are sent side by side all count, and leave other bytes and line endings as they are.
    (project / "dos").write_bytes(b"\xe9\r\na\r\nb\r\nc\r\n")
    edits = [{"old_text": f"{each}\n", "new_text": f"{each}\n{each}\n"} for each in "abc"]
    await asyncio.gather(*(call(session, "edit_file", path="dos", **each) for each in edits))
    assert (project / "dos").read_bytes() == b"\xe9\r\na\r\na\r\nb\r\nb\r\nc\r\nc\r\n"

    long = "".join(f"{number:099}\n" for number in range(450))
    (project / "long").write_text(long)
    pages = [await fields(session, "read_file", path="long", offset=offset) for offset in (1, 201, 401)]
    assert [page["next_offset"] for page in pages] == [201, 401, None]
    assert "".join(page["text"] for page in pages) == long
    part, _ = await call(session, "read_file", path="long", offset=2, limit=1)
    assert part == f"{1:099}\n[sandbox] Lines 2 to 2 of 450. Go on with offset=3."
    assert "only 450 lines" in await refusal(session, "read_file", path="long", offset=451)

    swelling = {"old_text": "0", "new_text": "0" * 2000, "replace_all": True}
    assert "64 MiB" in await refusal(session, "edit_file", path="long", **swelling)

    (project / "picture").write_bytes(PNG)
    assert (await session.call_tool("read_file", {"path": "picture"})).content[1].mime_type == "image/png"
    (project / "src/\udcff").write_bytes(bytes(3))
    assert await call(session, "list_files", path="src") == ("a (13 bytes)\n\\xff (3 bytes)", False)
    (project / "zeros").write_bytes(bytes(3))
    assert "binary" in await refusal(session, "read_file", path="zeros")

    (project / "many").mkdir()
    names = [f"{number:0200}" for number in range(100)]
    for name in names:
        (project / "many" / name).touch()
    first = await fields(session, "list_files", path="many")
    rest = await fields(session, "list_files", path="many", offset=first["next_offset"])
    assert [each["name"] for each in first["entries"] + rest["entries"]] == names and not rest["next_offset"]

    # The tools see and change only what the code could.
    for path in outside, "link", ".env":
        assert "No such file" in await refusal(session, "read_file", path=str(path))
    assert "[sandbox]" in await refusal(session, "write_file", path=".mcp.json", text="{}")
    assert not (project / ".mcp.json").exists()
    await refusal(session, "read_file", path="a\0b")


async def use_processes(session, project):
    server = (await fields(session, "start_process", command="sleep 600"))["id"]
    line = "echo one; touch up; until [ -e on ]; do sleep 0.1; done; echo two >&2; exit 3"
    job = await fields(session, "start_process", command=line)
    await asyncio.to_thread(eventually, (project / "up").exists)
    more = await fields(session, "read_process", id=job["id"])
    assert (job["output"] + more["output"], more["exit_code"]) == ("one\n", None)
    (project / "on").touch()
    ended = f"Process {job['id']} has ended with exit code 3.\ntwo"
    assert await call(session, "read_process", id=job["id"], wait=30) == (ended, False)
    listed = (await fields(session, "list_processes"))["processes"]
    assert [(each["id"], each["exit_code"]) for each in listed] == [(server, None), (job["id"], 3)]
    assert (await fields(session, "stop_process", id=server))["exit_code"] == -9
    assert "no process" in await refusal(session, "read_process", id="unknown")
    assert "wait" in await refusal(session, "read_process", id=server, wait=3600)


async def cancel_a_call(session, project):
    await call(session, "run_shell", command="touch earlier")
    code = (
        "import time\ntry: open('began', 'w').close(); time.sleep(600)\n"
        "finally: time.sleep(0.3); open('ended', 'w').close()"
    )
    running = asyncio.create_task(call(session, "run_python", code=code))
    await asyncio.to_thread(eventually, (project / "began").exists)
    running.cancel()
    await asyncio.wait([running])
    changed = await fields(session, "show_changes", last_call=True)
    assert [each["path"] for each in changed["changes"]] == ["began", "ended"]

    # A call that never ran changed nothing.
    assert "characters" in await refusal(session, "run_python", code="#" * (1 << 21))
    assert await call(session, "show_changes", last_call=True) == ("No changes.", False)


async def watch_progress(session, project):
    told = []

    async def on_progress(progress, total, message):
        told.append((progress, message))
        if [message for _, message in told].count("step 2\\x07") == 2:
            (project / "go").touch()

    line = r"printf 'step 1\nstep 2\a\n'; until [ -e go ]; do sleep 0.1; done; exit 3"
    result = await session.call_tool("run_shell", {"command": line}, progress_callback=on_progress)
    assert told[0][0] < told[1][0]
    assert result.structured_content.items() >= {"output": "step 1\nstep 2\a", "exit_code": 3}.items()
    failed = await fields(session, "run_python", code="print('a'); 1 / 0")
    assert (failed["output"], failed["error"]["name"]) == ("a", "ZeroDivisionError")
    assert failed["cell"] == result.structured_content["cell"] + 1


def test_files_processes_a_cancelled_call_and_progress(project, sandbox_home):
    outside = sandbox_home.parent / "home/private"
    outside.write_text("private")
    (project / "link").symlink_to(outside)
    (project / ".env").write_text("KEY=private")

    async def main():
        async with connect("mcp", "--project", str(project)) as session:
            tools = (await session.list_tools()).tools
            assert all(tool.title and tool.output_schema for tool in tools)
            assert {tool.name for tool in tools if tool.annotations.read_only_hint} == {
                *(
                    "read_file",
                    "list_files",
                    "show_changes",
                    "read_process",
                    "list_processes",
                    "list_checkpoints",
                ),
            }
            assert {tool.name for tool in tools if tool.annotations.open_world_hint} == {
                *("run_python", "run_shell", "start_process"),
            }
            await use_files(session, project, outside)
            await use_processes(session, project)
            await cancel_a_call(session, project)
            await watch_progress(session, project)

    asyncio.run(main())


def test_a_rewind_gives_back_work_and_gains_the_model_nothing(project):
    async def main():
        async with connect("mcp", "--project", str(project), "--allow-hosts", "example.test") as session:
            await call(session, "run_python", code="x = 1; open('a', 'w').write('one')")
            line = "until [ -e a.go ]; do sleep 0.1; done; echo went; sleep 600"
            job = (await fields(session, "start_process", command=line))["id"]
            point = await fields(session, "checkpoint", label="good")
            assert (await fields(session, "list_checkpoints"))["checkpoints"] == [point]

            async def go_on():
                await call(
                    session, "run_python", code="x += 1; open('a', 'w').write('two'); open('a.go', 'w')"
                )
                for _ in range(60):
                    if output := (await fields(session, "read_process", id=job, wait=0.2))["output"]:
                        return output

            assert await go_on() == "went\n"
            sandboxes.find("last").revoke("example.test")
            before = status()
            assert (await fields(session, "rewind", to="good"))["restored"] == ["a", "a.go"]
            assert await call(session, "run_python", code="x, open('a').read()") == ("(1, 'one')", False)
            after = status()
            assert not after["allow_hosts"] and after["time_left"] < before["time_left"]
            assert after["task_left"] <= before["task_left"]
            assert await go_on() == "went\n"

            (project / "a").write_text("a person's")
            text = await refusal(session, "rewind", to=point["id"], force=True)
            assert "cannot force" in text and "'a': " in text and (project / "a").read_text() == "a person's"
            assert await call(session, "run_python", code="x") == ("2", False)

            theirs = checkpoints.take(sandboxes.find("last"))
            assert "only a checkpoint that you took" in await refusal(
                session, "remove_checkpoint", id=theirs.id
            )
            assert await call(session, "remove_checkpoint", id=point["id"]) == ("Removed.", False)
            assert point["id"] not in (await call(session, "list_checkpoints"))[0]

            sandboxes.find("last").kill()
            assert (await call(session, "run_shell", command="true"))[1]
            assert "stopped from outside" in await refusal(session, "rewind", to=theirs.id)

    asyncio.run(main())


def test_only_a_person_applies_staged_changes(project):
    async def main():
        async with connect("mcp", "--project", str(project), "--project-mode", "staged") as session:
            await call(session, "write_file", path="a", text="one")
            await call(session, "checkpoint", label="good")
            await call(session, "write_file", path="b", text="two")
            assert (await call(session, "show_changes", last_call=True))[0].startswith("added b\n\n")
            assert not (await call(session, "rewind", to="good"))[1]
            assert not (await call(session, "restart"))[1]
            assert (await call(session, "show_changes"))[0].startswith("added a\n\n")

    asyncio.run(main())
    assert not list(project.iterdir())
    assert command("apply", "last").returncode == 0 and (project / "a").read_text() == "one"
