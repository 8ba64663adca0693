"""``jupyter sandbox mcp``: one sandbox as tools for a model."""

from typing import Any

import click

from .options import checked_settings, interpreter, setting_options


@click.command("mcp")
@click.option("--python", help="Another environment, or its interpreter. It needs only ipykernel.")
def mcp_command(python: str | None, **given: Any) -> None:
    """Serve a sandbox to an MCP client, over standard input and output.

    The profile is `agent` by default. Without --project the sandbox works in a temporary folder. Repeat an
    option to give a list: --allow-hosts @pip --allow-hosts example.org
    """
    settings = checked_settings(given, "Cannot serve")
    from .mcp_server import serve  # The SDK takes a second to load, which `--help` can do without.

    serve(settings | {"python": python and interpreter(python)})


mcp_command.params += setting_options()
