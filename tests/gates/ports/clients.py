"""Clients of an open port, which use no proxy."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import websocket

from tests.kernels import PATIENCE

SERVER = (Path(__file__).parent / "server.py").read_text()


def client(**options):
    return httpx.Client(trust_env=False, timeout=PATIENCE, **options)


def connect(url, address=None):
    parts = urlsplit(url)
    return socket.create_connection((address or parts.hostname, parts.port), timeout=PATIENCE)


def open_socket(url):
    """A WebSocket to the test server's echo."""
    return websocket.create_connection(f"ws{url.removeprefix('http')}socket", socket=connect(url))


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def is_listening(url, address=None):
    try:
        connect(url, address).close()
    except ConnectionRefusedError:
        return False
    return True
