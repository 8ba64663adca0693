"""A web server that the tests run in a sandbox: ``serve(port, address)`` starts it on a thread."""

import asyncio
import hashlib
import socket
import threading
from contextlib import suppress

import tornado.httpserver
import tornado.netutil
import tornado.web
import tornado.websocket

seen, events, pages = [], [], {}


class Echo(tornado.web.RequestHandler):
    def get(self):
        request = self.request
        seen.append(request.uri)
        digest = hashlib.sha256(request.body).hexdigest()
        self.write({"uri": request.uri, "headers": dict(request.headers), "body": digest})

    head = post = get


class Page(tornado.web.RequestHandler):
    def get(self, name):
        headers, body = pages[name]
        for header, value in headers:
            self.set_header(header, value)
        self.write(body)


class Bytes(tornado.web.RequestHandler):
    def get(self, count):
        self.write(bytes(range(256)) * (int(count) // 256))


class Endless(tornado.web.RequestHandler):
    async def get(self):
        self.write("first\n")
        await self.flush()
        self.left = asyncio.Event()
        await self.left.wait()

    def on_connection_close(self):
        events.append("left")
        self.left.set()


class Verbatim(tornado.web.RequestHandler):
    """Sends the request's body back in place of a response."""

    async def post(self):
        stream = self.detach()
        with suppress(OSError):
            await stream.write(self.request.body)
        stream.close()


class Socket(tornado.websocket.WebSocketHandler):
    def check_origin(self, origin):
        """As Bokeh's and Panel's servers do."""
        return origin.startswith("http://localhost:") and super().check_origin(origin)

    def on_message(self, message):
        return self.write_message(message, binary=isinstance(message, bytes))


ROUTES = [
    (r"/page/(.*)", Page),
    (r"/bytes/(\d+)", Bytes),
    ("/endless", Endless),
    ("/verbatim", Verbatim),
    ("/socket", Socket),
    ("/.*", Echo),
]


def serve(port, address="127.0.0.1"):
    listener = socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    listener.setblocking(False)

    async def main():
        application = tornado.web.Application(ROUTES, log_function=lambda _: None)
        tornado.httpserver.HTTPServer(application).add_sockets([listener])
        await asyncio.Event().wait()

    threading.Thread(target=lambda: asyncio.run(main()), daemon=True).start()
