"""``on_ask`` beyond what every backend is held to, and MCP's elicitation."""

import asyncio

import pytest
from mcp.types import ElicitResult

from kernel_provisioner import AsyncSandbox, Sandbox
from tests.cli.test_mcp import call, connect
from tests.contract.test_asking import CONNECT, server  # noqa: F401

pytestmark = pytest.mark.usefixtures("sandbox_home")


def test_with_nobody_to_ask_it_is_denied(server):  # noqa: F811
    with Sandbox(unlisted_hosts="ask") as box:
        result = box.run(f"{CONNECT}connect({server.port})")
    assert result.text == "'ConnectionRefusedError'" and "nobody to ask" in result.stderr
    assert not [each for each in result.events if each["type"] == "policy"]


def test_the_wait_is_not_the_cell_s_time_and_a_restart_keeps_the_answer(server):  # noqa: F811
    asked = []

    async def on_ask(request):
        asked.append(request.port)
        if request.port != server.port:
            raise RuntimeError("a bug in the callback")
        await asyncio.sleep(3)
        return "kernel"

    async def main():
        async with AsyncSandbox(unlisted_hosts="ask", on_ask=on_ask) as box:
            await box.run(CONNECT)
            assert (await box.run(f"connect({server.port})", timeout=2)).text == "'hello'"
            await box.restart()
            flood = await box.run(f"{CONNECT}[connect({server.port}), *{{connect(n) for n in range(1, 40)}}]")
            assert flood.text == str(["hello", "ConnectionRefusedError"])

    asyncio.run(main())
    assert asked == [server.port, *range(1, 11)]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_mcp_asks_its_user_and_runs_the_cell_once(server, mode):  # noqa: F811
    messages = []
    answers = [
        ElicitResult(action="accept", content={"allow": "once"}),
        ElicitResult(action="decline"),
        ElicitResult(action="accept", content={"allow": "always"}),
        ElicitResult(action="accept", content={"allow": "kernel"}),
    ]

    async def elicit(context, params):
        messages.append(params.message)
        return answers.pop(0)

    async def main():
        async with connect(
            "mcp", "--unlisted-hosts", "ask", mode=mode, elicitation_callback=elicit
        ) as session:
            await call(session, "run_python", code=f"{CONNECT}runs = 0")
            code = f"runs += 1\nprint(runs, connect({server.port}), connect({server.port}))"
            refused = "ConnectionRefusedError"
            for expected in (f"1 hello {refused}", f"2 {refused} {refused}", "3 hello hello"):
                assert expected in (await call(session, "run_python", code=code))[0]

    asyncio.run(main())
    assert len(messages) == 4 and f"host.internal:{server.port}, on your own machine" in messages[0]
