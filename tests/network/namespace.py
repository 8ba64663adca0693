"""The guest's side on a real Linux kernel: ``python -m tests.network.namespace FOLDER tun|veth``.

The gate and the servers get a network namespace that leads nowhere, and the guest's side another within it.
What a program in the guest saw, and what the gate recorded, is printed as JSON.
"""

import errno
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from guest import network
from kernel_provisioner import link, linux

from .gate import Gate
from .servers import Server, echo, read_all

V4, V6, PORT = "203.0.113.5", "2001:db8::5", 5432


def talk(host, port=PORT, size=10):
    data = b"\0" + os.urandom(size)
    try:
        connection = socket.create_connection((host, port), 30)
    except OSError as error:
        return type(error).__name__
    with connection:
        threading.Thread(
            target=lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR))
        ).start()
        return "echoed" if read_all(connection) == data else "garbled"


def datagram(host):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.settimeout(30)
        udp.connect((host, 53))
        try:
            udp.send(b"data")
            return udp.recv(10).decode()
        except OSError as error:
            return errno.errorcode.get(error.errno)


def program():
    """Also runs under gVisor."""
    with ThreadPoolExecutor(40) as pool:
        crowd = set(pool.map(talk, [V4, V6, "db.example.org"] * 40))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        for junk in (b"", b"\0" * 11, b"\0" * 12, b"\xff" * 600):
            udp.sendto(junk, ("127.0.0.1", 53))
    return {
        "name": talk("db.example.org", size=3_000_000),
        "v4": talk(V4),
        "v6": talk(V6, size=3_000_000),
        "crowd": sorted(crowd),
        "own loopback": talk("127.0.0.1", Server(echo).port),
        "denied name": talk("other.example.org"),
        "denied port": talk("db.example.org", PORT + 1),
        "denied v4": talk("203.0.113.6"),
        "denied v6": talk("2001:db8::6"),
        "nothing listens": talk(V4, 81),
        "udp": [datagram(V4), datagram(V6)],
    }


def guest(folder, device):
    linux.enter_namespaces(linux.CLONE_NEWNET)
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    linux.mount(folder / "resolv.conf", "/etc/resolv.conf", flags=linux.MS_BIND)
    network.files.FOLDER = folder / "run"
    if device == "veth" and os.path.isdir("/dev/net"):
        linux.mount("tmpfs", "/dev/net", "tmpfs")
    network.start(lambda: link.connect(folder / "gate.sock"))
    network.claim({"generation": 1})
    seen = program()
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as ping:
        ping.settimeout(30)
        ping.sendto(b"\x08\0\xf7\xff\0\0\0\0", (V4, 0))
        seen["ping"] = list(ping.recv(200)[20:22])
    print(json.dumps(seen))


def isolate():
    """Leave the machine's network for one that has only the servers."""
    linux.enter_namespaces(linux.CLONE_NEWNET)
    environ = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    commands = ["link set lo up", *(f"address add {each} dev lo" for each in (V4, "203.0.113.6"))]
    commands += [f"address add {each} dev lo nodad" for each in (V6, "2001:db8::6")]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, env=environ, check=True)
    return [Server(echo, at=(each, PORT)) for each in (V4, V6, "203.0.113.6", "2001:db8::6")]


RULES = [f"db.example.org:{PORT}", f"203.0.113.4/31:{PORT}", f"{V4}:81", f"2001:db8::4/127:{PORT}"]
EXPECTED = {
    **dict.fromkeys(["name", "v4", "v6", "own loopback"], "echoed"),
    **dict.fromkeys(["denied port", "denied v4", "denied v6", "nothing listens"], "ConnectionRefusedError"),
    "crowd": ["echoed"],
    "denied name": "gaierror",
    "udp": ["ECONNREFUSED"] * 2,
}


def host(folder, device):
    servers = isolate()
    gate = Gate(folder, {"db.example.org": [V6]})
    gate.claim(RULES, {})
    seen = subprocess.check_output([sys.executable, "-m", __spec__.name, folder, device, "guest"])
    reached = [server.connections for server in servers]
    print(
        json.dumps({"seen": json.loads(seen), "denied": gate.records(verdict="denied"), "reached": reached})
    )
    gate.close()


if __name__ == "__main__":
    (guest if sys.argv[3:] else host)(Path(sys.argv[1]), sys.argv[2])
