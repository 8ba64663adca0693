"""The real gate in a process of its own, with the test as its warden and as its guest.

The gate's resolver is replaced: a name has only the addresses that the test gave it, and each lookup is
reported. So nothing here can leave the loopback interface.
"""

import json
import multiprocessing
import queue
import socket
import sys
import threading
import time

from guest.network.host import Host
from guest.network.loop import Loop
from guest.network.relay import Relay
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.gates import network
from kernel_provisioner.ipc import sockets
from kernel_provisioner.ipc.link import LinkClosed
from kernel_provisioner.policy import Policy
from kernel_provisioner.policy.secrets import parse_secrets
from tests.wire import RawLink

PATIENCE = 30
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, *({"pytest"} & sys.modules.keys())])
_LOOP = Loop()


def _serve(connection, names, limits, errors):
    sys.stderr = open(errors, "w", buffering=1)  # noqa: SIM115
    warden = RawLink(connection)

    def getaddrinfo(host, *args, **kwargs):
        warden.send({"event": "resolved", "name": host.decode()})
        if host.decode() not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, 1, 6, "", (each, 0)) for each in names[host.decode()]]

    socket.getaddrinfo = getaddrinfo
    for name, value in limits.items():
        module, attribute = name.split(".")
        assert hasattr(getattr(network, module), attribute)
        setattr(getattr(network, module), attribute, value)
    network.run(connection)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Gate:
    def __init__(self, folder, names=None, limits=None):
        self.path, self.errors = folder / "gate.sock", folder / "errors.txt"
        self.link, other = RawLink.pair()
        self.process = _PROCESSES.Process(
            target=_serve, args=(other.socket, names or {}, limits or {}, self.errors)
        )
        self.process.start()
        other.close()
        self.events, self._answers = [], queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        with sockets.listen(self.path) as listener:
            self.link.send({"op": "attach_network"}, [listener.fileno()])
        assert self._answers.get(timeout=PATIENCE) == {"event": "done"}
        self.host = Host(self.dial)

    def _read(self):
        try:
            while message := self.link.receive():
                (self._answers.put if message["event"] in ("done", "failed") else self.events.append)(message)
        except LinkClosed:
            pass

    def ask(self, op, **message):
        self.link.send({"op": op, **message})
        return self.answer()

    def answer(self):
        answer = self._answers.get(timeout=PATIENCE)
        if answer["event"] == "failed":
            raise SandboxError(answer["text"])
        return answer

    def claim(self, allow, environ, shared=(), secrets=None, ceiling=None, **settings):
        policy = Policy(allow_hosts=tuple(allow), secrets=parse_secrets(secrets or {}), **settings).to_json()
        python = self.path.parent / "venv/bin/python"
        answer = self.ask(
            "claim_network",
            policy=policy,
            environ=environ,
            python=str(python),
            home=str(self.path.parent),
            id="abcd1234-5",
            shared=shared,
            ceiling=ceiling,
        )
        self.env, self.guest = answer["env"], answer["guest"]

    def close(self):
        if self.process.is_alive():
            self.ask("close")
        self._reader.join(PATIENCE)
        self.process.join(PATIENCE)
        self.link.close()
        assert (self.process.exitcode, self.errors.read_text()) == (0, "")

    def dial(self):
        connection = sockets.connect(self.path)
        connection.settimeout(PATIENCE)
        return connection

    def lookup(self, name):
        return self.host.ask(op="lookup", name=name, type=1)["allowed"]

    def open(self, host, port):
        """The guest's stream to the gate, once it is connected."""
        stream = self.host.open(op="connect", host=host, port=port)
        stream.settimeout(PATIENCE)
        if stream.recv(1) != b"+":
            stream.close()
            raise ConnectionRefusedError
        return stream

    def connect(self, host, port):
        """What a program in the guest would hold, through the guest's own relay."""
        stream = self.open(host, port)
        if not any(each.name == "relays" for each in threading.enumerate()):
            threading.Thread(target=_LOOP.run, name="relays", daemon=True).start()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            program = socket.create_connection(listener.getsockname(), PATIENCE)
            accepted = listener.accept()[0]
        wake, waker = socket.socketpair()

        def begin():
            _LOOP.forget(wake.fileno())
            wake.close()
            Relay(_LOOP, accepted, stream)

        _LOOP.watch(wake.fileno(), 1, begin)
        waker.close()
        return program

    def records(self, **wanted):
        self.ask("cell", cell=None)
        found = [each["fields"] for each in self.events if each["event"] == "record"]
        return [each for each in found if wanted.items() <= each.items()]

    def record(self, **wanted):
        return until(lambda: self.records(**wanted))[-1]

    def notes(self):
        self.ask("cell", cell=None)
        return [each["text"] for each in self.events if each["event"] == "note"]

    def resolved(self):
        self.ask("cell", cell=None)
        return [each["name"] for each in self.events if each["event"] == "resolved"]

    def everything_told(self):
        """All that has left the gate for the warden or the guest, but for the traffic itself."""
        self.ask("cell", cell=None)
        return json.dumps([self.events, self.env, self.guest])
