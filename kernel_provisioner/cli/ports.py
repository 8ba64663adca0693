"""``ports`` and ``forward``: what listens in a sandbox, and opening it to a browser."""

import json
import os

import click
import msgspec

from ..control import sandboxes
from ..errors import Code, SandboxError
from ..protocol.control import HUB_VARIABLE, ON_A_HUB
from .text import inert


@click.command("forward")
@click.argument("kernel", metavar="ID")
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--close", is_flag=True, help="Close the port again, with its connections.")
def forward_command(kernel: str, port: int, close: bool) -> None:
    """Open a running kernel's PORT, and print its address.

    The setting `ports` must cover PORT. It stays open until it is closed or the sandbox ends.
    """
    sandbox = sandboxes.find(kernel)
    if close:
        sandbox.unforward(port)
        return click.echo(f"Closed port {port} of kernel {sandbox.id[:8]}.")
    if HUB_VARIABLE in os.environ:
        raise SandboxError(ON_A_HUB, code=Code.REFUSED)
    forwarded = sandbox.forward(port)
    click.echo(forwarded.url)
    click.echo(f"From Windows, or through an SSH tunnel to that port: {forwarded.browser_url}", err=True)


@click.command("ports")
@click.argument("kernel", metavar="ID")
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
def ports_command(kernel: str, as_json: bool) -> None:
    """List the ports that a running kernel listens on, or has open."""
    ports = sandboxes.find(kernel).ports()
    if as_json:
        for each in ports:
            click.echo(json.dumps(msgspec.to_builtins(each)))
        return
    click.echo("PORT   STATE        COMMAND" if ports else "Nothing is listening.")
    for each in ports:
        state = "open" if each.open else "not allowed" if each.refusal else "closed"
        command = "(nothing is listening)" if each.command is None else inert(each.command)
        click.echo(f"{each.port:<7}{state:<13}{command}".rstrip())
