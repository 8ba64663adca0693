"""Runs as a user of the service. It evaluates each line that it reads, and answers in JSON."""

import json
import os
import socket
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from kernel_provisioner import Sandbox, SandboxError
from kernel_provisioner.client import service
from kernel_provisioner.client.launch import describe
from kernel_provisioner.control import sandboxes
from kernel_provisioner.ipc import sockets
from kernel_provisioner.protocol.launch import VERSION
from kernel_provisioner.protocol.service import OpenStateFolder, version
from tests.kernels import PATIENCE, Kernel, manager_for
from tests.wire import RawLink

kernels = {}


def start(folder=".", environ={}, launch={}, **settings):  # noqa: B006
    kernel = Kernel(manager_for(settings), Path(folder).absolute(), env=os.environ | environ, **launch)
    kernels[kernel.id] = kernel
    return kernel.id


def run(kernel_id, code):
    result = kernels[kernel_id].run(code)
    return {"stdout": result.stdout, "stderr": result.stderr, "error": result.error}


def stop(kernel_id):
    kernels.pop(kernel_id).stop()


def status(wanted):
    return sandboxes.find(wanted).status.to_json()


def first_line(url):
    """Of the answer to a GET."""
    parts = urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port), timeout=PATIENCE) as connection:
        connection.sendall(f"GET {parts.path} HTTP/1.0\r\nHost: {parts.netloc}\r\n\r\n".encode())
        return connection.makefile().readline().strip()


def asking(*cells, **settings):
    """Run cells, allowing each host that is asked about. Returns those ports, and each cell's output."""
    asked = []
    with Sandbox(
        ".", unlisted_hosts="ask", on_ask=lambda each: not asked.append(each.port), **settings
    ) as box:
        results = [box.run(each) for each in cells]
    return asked, [each.stdout + each.stderr for each in results]


def state_descriptor():
    return service.call(OpenStateFolder()).fds[0]


def forge(order={}, claim={}, policy={}):  # noqa: B006
    """Send a launch that no honest client would. Returns the refusal, or the status of what started."""
    _, *honest = describe("forged", Path.cwd(), os.environ, key=b"k", signature_scheme="hmac-sha256")
    honest_order, honest_claim = msgspec.to_builtins(honest)
    claim = honest_claim | {"policy": honest_claim["policy"] | policy} | claim
    if claim["project"] != honest_claim["project"] and os.path.exists(claim["project"]):
        claim["place"] = [(found := os.stat(claim["project"])).st_dev, found.st_ino]
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(5)]
    with closing(RawLink(service.connect().socket)) as link:
        request = {"op": "launch", "version": VERSION, "order": honest_order | order, "claim": claim}
        link.send(request, [each.fileno() for each in listeners])
        answer = link.receive(PATIENCE * 2)
        if answer["event"] != "started":
            return answer["text"]
        started = status(claim["id"])
        link.send({"op": "signal", "number": 9})
        link.receive(PATIENCE)
        return started


def send(*messages, greet=False):
    """The answer to the last of some messages, on a new connection."""
    with closing(RawLink(sockets.connect(service.socket_path()))) as link:
        for message in [{"op": "hello", "version": version()}] * greet + list(messages):
            link.send(message)
            answer = link.receive(PATIENCE)
        return answer


def attempt(expression):
    """The name of the error that an expression raises, or None."""
    try:
        eval(expression)
    except OSError as error:
        return type(error).__name__


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = {"value": eval(json.loads(line))}
        except SandboxError as error:
            answer = {"refusal": str(error)}
        print(json.dumps(answer), flush=True)
    for each in list(kernels):
        stop(each)
