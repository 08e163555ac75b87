"""Fuzz HTTP/1.1 from a client through a real gateway, with sockets replaced by memory.

    pip install atheris && python -m tests.fuzz.http1 -max_total_time=60

An input is a client's bytes, where they are split, and when each peer reads and answers. A plain
parser in this file says which requests those bytes hold. These are findings:

- The app gets a request that the client did not send, or bytes that are not HTTP.
- An answer is badly framed, is another request's, or never comes on a connection that stays open.
- The gateway reads far ahead of the request that it is serving.
- An error is logged, or a task or a buffer outlives its connection.
"""

import asyncio
import logging
import re
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import atheris

with atheris.instrument_imports(include=["ce_gateway.proxy"]):
    from ce_gateway.gateway import Gateway, load_config
    from ce_gateway.proxy.destinations import Dialer

ONE_READ, MOST_AHEAD = 256_000, 1 << 20
METHODS = [b"GET", b"POST", b"POST", b"HEAD", b"OPTIONS", b"CUSTOM", b"PROPFIND", b"CONNECT"]
PATHS = [b"/", b"/", b"/", b"/_ce/none", b"/_ce/runners/heartbeat", b"http://a/", b"/../"]
VERSIONS = [b"1.1"] * 5 + [b"1.0", b"1.0\r\nConnection: keep-alive"]
DECOY = b"DECOY /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
BODIES = [b"abc", DECOY, DECOY.replace(b"DECOY", b"GET"), b"0\r\n\r\n", b"x" * 70_000, b""]
FIELDS = [
    b"Connection: close",
    b"Connection: Content-Length",
    b"Connection: Upgrade\r\nUpgrade: websocket",
    b"Connection: Upgrade\r\nUpgrade: h2c",
    b"Expect: 100-continue",
    b"Expect: more",
    b"Trailer: Sum",
    b"TE: trailers",
    b"Origin: http://a",
    b"Content-Length: 3",
    b"Transfer-Encoding: chunked",
    b"Transfer-Encoding: identity",
    b"Transfer-Encoding:",
    b"X: DECOY /smuggled HTTP/1.1",
    b"X: " + b"x" * 60_000,
]
#: What follows the app's status line and its X-Target, and the body that a HEAD leaves out.
ANSWERS = [
    (b"200 OK", b"Content-Length: 2\r\n", b"ok"),
    (b"200 OK", b"Transfer-Encoding: chunked\r\n", b"2\r\nok\r\n0\r\nSum: 1\r\n\r\n"),
    (b"204 No Content", b"", b""),
    (b"304 Not Modified", b"Content-Length: 2\r\n", b""),
    (b"103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK", b"Content-Length: 2\r\n", b"ok"),
]
HEAD = re.compile(rb"[\r\n]*+([^\r\n]+)\r\n((?:[\w!#$%&'*+.^`|~-]+:[^\r\n\0]*\r\n)*)\r\n")
CHUNK = re.compile(rb"([0-9a-fA-F]+)(?:;[^\n]*)?\r\n")
TRAILERS = re.compile(rb"(?:[^\r\n]+\r\n)*\r\n")


@dataclass
class Message:
    words: list[bytes]
    fields: dict[bytes, bytes]
    body: bytes = b""
    #: Its end in the stream, if all of it is there.
    end: int | None = None


def message_at(stream, at, has_body=lambda words: True):
    if not (head := HEAD.match(stream, at)):
        return None
    lines = (line.partition(b":") for line in head[2].split(b"\r\n")[:-1])
    fields = {name.lower(): value.strip(b" \t") for name, _, value in lines if value.strip(b" \t")}
    message, at = Message(head[1].split(), fields), head.end()
    length = fields.get(b"content-length", b"0")
    if not has_body(message.words):
        message.end = at
    elif b"transfer-encoding" in fields:
        while (chunk := CHUNK.match(stream, at)) and (size := int(chunk[1], 16)):
            message.body += stream[chunk.end() : chunk.end() + size]
            at = chunk.end() + size + 2
            if stream[at - 2 : at] != b"\r\n":
                return message
        if chunk and (trailers := TRAILERS.match(stream, chunk.end())):
            message.end = trailers.end()
    elif length.isdigit():
        message.body = stream[at : at + int(length)]
        message.end = at + int(length) if len(message.body) == int(length) else None
    return message


def requests_in(stream):
    requests, at = [], 0
    while at is not None and (request := message_at(stream, at)):
        requests.append(request)
        at = request.end
    return requests


class Socket(asyncio.Transport):
    """Keeps what is written."""

    def __init__(self, protocol):
        no_socket = SimpleNamespace(fileno=lambda: -1, setsockopt=lambda *options: None)
        super().__init__({"peername": ("127.0.0.1", 1), "socket": no_socket})
        self.protocol, self.written = protocol, b""
        self.closing = self.paused = self.full = False
        protocol.connection_made(self)

    def feed(self, data):
        if not self.closing:
            self.protocol.data_received(data)

    def set_full(self, full):
        if full != self.full and not self.closing:
            self.full = full
            (self.protocol.pause_writing if full else self.protocol.resume_writing)()

    def write(self, data):
        if not self.closing:
            self.written += data

    def close(self):
        if not self.closing:
            self.closing = True
            loop.call_soon(lambda: self.protocol.connection_lost(None))

    abort = close

    def is_closing(self):
        return self.closing

    def set_protocol(self, protocol):
        self.protocol = protocol

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


class App(Socket):
    """Answers each request with its target."""

    at, is_answered = 0, False

    def answer(self, take, early=False):
        if self.closing or not (request := message_at(self.written, self.at)):
            return
        if not self.is_answered and (request.end or early):
            status, framing, body = take.PickValueInList(ANSWERS[::-1])
            method, target, _ = request.words
            self.feed(b"HTTP/1.1 %b\r\nX-Target: %b\r\n%b\r\n" % (status, target, framing))
            self.unsaid, self.is_answered = b"" if method == b"HEAD" else body, True
        elif self.is_answered and self.unsaid:
            self.feed(self.unsaid)
            self.unsaid = b""
        if self.is_answered and not self.unsaid and request.end:
            self.at, self.is_answered = request.end, False


async def connect(dialer, target, new, tls):
    apps.append(app := App(new()))
    return app.protocol


def next_request(take, number):
    """In pieces, between which a split is most likely to matter."""
    start = take.PickValueInList(METHODS), take.PickValueInList(PATHS), number
    pieces = [b"%b %b?%d HTTP/" % start, take.PickValueInList(VERSIONS), b"\r\n"]
    for _ in range(take.ConsumeIntInRange(0, 2)):
        field = take.PickValueInList(FIELDS)
        pieces += [field[:3], field[3:] + b"\r\n"]
    pieces.append(b"Host: a\r\n")
    framing, body = take.ConsumeIntInRange(0, 2), take.PickValueInList(BODIES)
    if framing == 0:
        return [*pieces, b"\r\n"]
    if framing == 1:
        return [*pieces, b"Content-Length: %d\r\n\r\n" % len(body), body[:1], body[1:]]
    chunk = [b"%x;a=b\r\n" % len(body), body, b"\r\n"] if body else []
    end = take.PickValueInList([b"0\r\n\r\n", b"0\r\nSum: 1\r\n\r\n"])
    return [*pieces, b"Transfer-Encoding: chunked\r\n\r\n", *chunk, end]


def reads_of(take):
    count = take.ConsumeIntInRange(1, 4)
    pieces = [piece for number in range(count) for piece in next_request(take, number)]
    for _ in range(take.PickValueInList([0, 0, 1, 2])):
        index = take.ConsumeIntInRange(0, len(pieces) - 1)
        piece, at = pieces[index], take.ConsumeIntInRange(0, min(len(pieces[index]), 60))
        new = take.ConsumeBytes(take.ConsumeIntInRange(0, 4))
        pieces[index] = piece[:at] + new + piece[at + take.ConsumeIntInRange(0, 4) :]
    reads = [b""]
    for piece in pieces:
        if len(reads[-1]) + len(piece) > ONE_READ or take.ConsumeIntInRange(0, 3) == 3:
            at = take.ConsumeIntInRange(0, min(len(piece), 40)) if take.ConsumeBool() else 0
            reads[-1:] = [reads[-1] + piece[:at], piece[at:]]
        else:
            reads[-1] += piece
    return [read for read in reads if read]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def settle(take, client):
    """Let both peers take and answer everything, until nothing moves."""
    client.set_full(False)
    last = None
    while last != (last := [(len(each.written), each.closing) for each in (client, *apps)]):
        for _ in range(3):
            for app in apps:
                app.set_full(False)
                app.answer(take)
            await turns(3)


async def send(take, client, reads):
    for read in reads:
        if client.paused:
            await settle(take, client)
            assert client.closing or not client.paused, "it has stopped reading for good"
        client.feed(read)
        match take.ConsumeIntInRange(0, 9):
            case 0 | 1 | 2:
                await settle(take, client)
            case 3:
                client.set_full(not client.full)
            case 4 if apps:
                apps[-1].set_full(not apps[-1].full)
            case 5 | 6 if apps:
                apps[-1].answer(take, early=True)
            case 7 if apps and take.ConsumeBool():
                apps[-1].close()
        await turns(take.PickValueInList([6, 1, 0]))


async def flood(take, client):
    """Pipeline as fast as the gateway reads, which must be no faster than it serves."""
    request = b"GET /flood HTTP/1.1\r\nHost: a\r\n\r\n"
    read, ahead = request * (ONE_READ // len(request)), 0
    for _ in range(600):
        if not client.paused and not client.closing:
            client.feed(read)
            ahead += len(read)
            assert ahead < MOST_AHEAD, "it reads ahead without bound"
        for app in apps:
            app.answer(take)
        await turns(2)


def check_what_the_app_got(requests):
    for app in apps:
        got = requests_in(app.written)
        assert not got or got[-1].end in (None, len(app.written)), app.written
        assert got or not app.written, app.written
        unseen = iter(requests)
        for request in got:
            assert any(is_copy(request, sent) for sent in unseen), (request, requests)


def is_copy(request, sent):
    is_whole = sent.end and request.body == sent.body
    return (
        request.words[0] == sent.words[0].upper()
        and is_target_of(request.words[1], sent)
        and (is_whole if request.end else sent.body.startswith(request.body))
    )


def is_target_of(target, sent):
    """An absolute target is rewritten, and a fragment dropped."""
    return sent.words[1][:1] != b"/" or sent.words[1].startswith(target.rstrip(b"?"))


def check_answers(client, requests):
    stream, at = client.written, 0
    for request in [*requests, None]:

        def has_body(words, request=request):
            is_head = request is not None and request.words[0].upper() == b"HEAD"
            return not is_head and words[1] not in (b"100", b"103", b"204", b"304")

        while (answer := message_at(stream, at, has_body)) and answer.words[1] < b"200":
            at = answer.end
        if answer is None:
            assert at == len(stream), stream[at:]
            assert client.closing or request is None or not request.end, ("no answer", request)
            return
        assert answer.words[0] == b"HTTP/1.1", stream[at:]
        if (target := answer.fields.get(b"x-target")) is not None:
            assert request is not None and is_target_of(target, request), (answer, request)
            assert b"ok".startswith(answer.body), answer
        if answer.fields.get(b"connection") == b"close" or answer.end is None:
            assert client.closing or request is None or not request.end, ("left open", answer)
            assert stream.count(b"\r\nX-Request-Id: ", at) == 1, stream[at:]
            return
        assert request is not None, ("nobody asked for", answer)
        at = answer.end


async def play(take):
    tasks, client = asyncio.all_tasks(), Socket(server())
    connection, reads = client.protocol, reads_of(take)
    ending = take.ConsumeIntInRange(0, 255)
    await send(take, client, reads)
    stream = b"".join(reads)
    requests = requests_in(stream)
    if ending % 4 != 3:  # Otherwise the client leaves at whatever point that is.
        await settle(take, client)
        if client.protocol is connection:
            check_answers(client, requests)
    check_what_the_app_got(requests)
    if ending == 100 and requests and requests[-1].end == len(stream):
        await flood(take, client)
    client.close()
    await turns(6)
    while apps:
        apps.pop().close()
    await turns(6)
    left = [task for task in asyncio.all_tasks() - tasks if "/proxy/" in source_of(task)]
    assert connection.task.done() and not left, left
    with suppress(asyncio.CancelledError):
        connection.task.result()
    assert not server.clients and not server.awaiting_head and not gateway.proxy.streams
    assert not server.buffers.used and not findings, findings


def source_of(task):
    return task.get_coro().cr_code.co_filename


def run(data):
    try:
        loop.run_until_complete(play(atheris.FuzzedDataProvider(data)))
    except BaseException:
        shown = re.sub("x{99,}", "x...", str(reads_of(atheris.FuzzedDataProvider(data))))
        print("reads:", shown, file=sys.stderr)
        raise


class Findings(logging.Handler):
    def emit(self, record):
        findings.append(self.format(record))


if __name__ == "__main__":
    apps, findings, loop = [], [], asyncio.new_event_loop()
    logging.getLogger().addHandler(Findings(logging.ERROR))
    Dialer.connect = connect
    # The app's port is ours, in case anything but `connect` should dial it.
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        settings = {
            "data_dir": folder,
            "sidecar": {"app": f"http://127.0.0.1:{port.getsockname()[1]}"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "admin": {"listen": "127.0.0.1:0"},
        }
        gateway = loop.run_until_complete(Gateway(load_config(None, settings)).__aenter__())
        server = gateway._listeners._servers["orchestrator"][0]
        atheris.Setup(sys.argv, run)
        atheris.Fuzz()
