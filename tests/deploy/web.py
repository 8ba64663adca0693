"""A Jupyter server's API as a remote client uses it: over HTTP and a websocket."""

import json
import socket
import uuid
from contextlib import closing

import requests
import websocket

from tests.kernels import PATIENCE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Api:
    def __init__(self, url, token):
        self.url, self.token = url, token
        self._headers = {"Authorization": f"token {token}"} if token else {}

    def call(self, method, route, /, **body):
        with requests.Session() as session:
            session.trust_env = False
            options = {"headers": self._headers, "timeout": PATIENCE * 2, "allow_redirects": False}
            return session.request(method, self.url + route, json=body or None, **options)

    def ask(self, method, route, /, **body):
        response = self.call(method, route, **body)
        assert response.status_code < 300, response.text
        return response.json() if response.content else None

    def answers(self, route="api"):
        try:
            return self.call("GET", route).status_code < 500
        except requests.ConnectionError:
            return False

    def run(self, kernel_id, code):
        """Run a cell that must succeed. Returns what it printed."""
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
        url = f"ws{self.url.removeprefix('http')}api/kernels/{kernel_id}/channels"
        options = {"header": self._headers, "timeout": PATIENCE, "http_no_proxy": ["127.0.0.1"]}
        printed = ""
        with closing(websocket.create_connection(url, **options)) as channels:
            channels.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
            while True:
                message = json.loads(channels.recv())
                if message["parent_header"].get("msg_id") != header["msg_id"]:
                    continue
                content = message["content"]
                assert message["header"]["msg_type"] != "error", content
                printed += content["text"] if content.get("name") == "stdout" else ""
                if content.get("execution_state") == "idle":
                    return printed
