"""Whatever bytes the guest answers with, the client gets well-formed HTTP under our policy, or a reset."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import h11
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.gates.network.streams import SocketStream, Stream
from kernel_provisioner.gates.ports import GuestStreams, headers
from kernel_provisioner.gates.ports.exchange import Exchanges, Usage
from kernel_provisioner.gates.ports.site import Admitted, Answer, Site

SITE = Site(8000, "127.2.3.4", 40000, "name.localhost", "token")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def soup(*pieces):
    return st.lists(st.sampled_from(pieces) | st.binary(max_size=2), max_size=8).map(b"".join)


LOCATIONS = soup(
    *(b"/", b"//", b"\\", b"\t", b" ", b"@", b":", b"?", b"#", b"..", b"[", b"\xa0", b"http:", b"http://"),
    *(b"other.invalid", b"localhost:8000", SITE.named_host),
)
LINES = st.sampled_from(
    [
        *(b"Content-Length: 3", b"Content-Length: 9", b"Transfer-Encoding: chunked", b"Connection: close"),
        *(b"Upgrade: websocket", b"Set-Cookie: ;", b"Set-Cookie: a=b; domain=localhost", b" folded", b""),
    ]
) | LOCATIONS.map(b"Location: ".__add__)
RESPONSES = st.builds(
    lambda status, lines, body: b"\r\n".join([b"HTTP/1.1 " + status, *lines, b"", body]),
    st.sampled_from(
        [b"200 OK", b"200", b"101 X", b"103 X", b"204 X", b"302 X", b"304 X", b"999 \xff", b"000"]
    ),
    st.lists(LINES, max_size=4),
    soup(b"abc", b"3\r\nabc\r\n", b"0\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"),
)


class Scripted(Stream):
    """Stands in for the guest."""

    def __init__(self, answer):
        self.unread(answer)

    @asynccontextmanager
    async def open(self, port):
        yield self

    async def _read(self):
        return b""

    async def write(self, data):
        pass

    async def end(self):
        pass


async def exchange(answer):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"GET /token/ HTTP/1.1\r\nHost: %b\r\nConnection: close\r\n\r\n" % SITE.named_host)
        serving = asyncio.create_task(Exchanges(SITE, SocketStream(ours), Scripted(answer), Usage()).serve())
        serving.add_done_callback(lambda _: ours.shutdown(socket.SHUT_WR))
        client, received = SocketStream(theirs), b""
        while more := await client.read():
            received += more
        await client.end()
        await serving
    return received


@SEEDED
@given(RESPONSES)
def test_any_answer_gives_one_response_with_our_policy(answer):
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    client.receive_data(asyncio.run(exchange(answer)))
    response = client.next_event()
    assert {(name.lower(), value) for name, value in headers.protection(SITE)} <= set(response.headers)
    assert not any(name == b"set-cookie" and b"domain" in value for name, value in response.headers)
    while isinstance(client.next_event(), h11.Data):
        pass
    assert client.trailing_data[0] == b""


@SEEDED
@given(LOCATIONS)
def test_a_redirect_that_passes_names_the_site_itself(location):
    try:
        response = h11.Response(status_code=302, headers=[(b"Location", location)])
    except h11.LocalProtocolError:
        return
    with suppress(Answer):
        passed = headers.for_client(SITE, response, Admitted(SITE.named_host, b"/a/b", b"", False))
        assert dict(passed.headers)[b"location"].startswith(b"http://name.localhost:40000/")


@settings(SEEDED, max_examples=30)
@given(st.binary(max_size=80))
def test_a_stream_without_the_ticket_is_never_taken_for_the_servers(noise):
    async def main():
        def dial(port, ticket):
            for data in (noise, f"{ticket}+".encode() + b"\0\0\0\2ok"):
                with socket.socket(socket.AF_UNIX) as stream:
                    stream.connect(listener.getsockname())
                    stream.sendall(data)

        listener = socket.socket(socket.AF_UNIX)
        listener.bind("")
        listener.listen()
        streams = GuestStreams(listener, dial, 60)
        async with streams.open(8000) as stream:
            assert await stream.read() == b"ok"
        streams.close()

    asyncio.run(main())
