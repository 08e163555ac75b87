"""Fuzz HTTP/2 on both sides of a real gateway, with sockets replaced by memory.

    pip install atheris && python -m tests.fuzz.http2 -max_total_time=60

An input is a script of frames from one client and from the app. A logged error, an exception in a
callback, or a request that outlives its connection is a finding.
"""

import asyncio
import logging
import socket
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["ce_gateway.proxy"]):
    from ce_gateway.gateway import Gateway, load_config
    from ce_gateway.proxy.destinations import Dialer
    from ce_gateway.proxy.headers import Peer
    from ce_gateway.proxy.http2.connection import Connection

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8
END_HEADERS = 4
METHODS = [b"POST", b"GET", b"HEAD", b"OPTIONS", b"CONNECT"]
PATHS = [b"/a.B/C", b"/", b"*", b"/discovery", b"/_ce/runners/heartbeat", b"/_ce/ai/trickle/a/0"]
STATUSES = [b"200", b"200", b"103", b"100", b"101", b"204", b"304", b"404", b"999", b"099"]
FIELDS = [
    (b"content-type", b"application/grpc"),
    (b"content-type", b"text/event-stream"),
    (b"content-length", b"3"),
    (b"te", b"trailers"),
    (b"trailer", b"sum"),
    (b"sum", b"1"),
    (b"grpc-status", b"0"),
    (b"grpc-timeout", b"1n"),
    (b"expect", b"100-continue"),
    (b"cookie", b"a=1"),
    (b"origin", b"http://a"),
    (b"host", b"b"),
    (b"link", b"</a>"),
    (b"location", b"/a"),
]


class Socket(asyncio.Transport):
    """Drops what is written."""

    def __init__(self, protocol):
        super().__init__()
        self.protocol, self.closing = protocol, False
        protocol.connection_made(self)

    def feed(self, data):
        if not self.closing:
            self.protocol.data_received(data)

    def close(self):
        if not self.closing:
            self.closing = True
            loop.call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.closing

    def get_write_buffer_size(self):
        return 0

    def write(self, data=b""):
        pass

    abort, pause_reading, resume_reading = close, write, write


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def head(take, stream, fields):
    for _ in range(take.ConsumeIntInRange(0, 4)):
        name, value = take.PickValueInList(FIELDS)
        fields.append((name, value if take.ConsumeIntInRange(0, 3) else take.ConsumeBytes(5)))
    block = b"".join(b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in fields)
    return frame(HEADERS, END_HEADERS | take.ConsumeBool(), stream, block)


def next_frame(take, from_app):
    stream, kind = 1 + 2 * take.ConsumeIntInRange(0, 2), take.ConsumeIntInRange(0, 9)
    if kind < 3 and from_app:
        return head(take, stream, [(b":status", take.PickValueInList(STATUSES))])
    if kind < 3:
        path = take.PickValueInList(PATHS) + take.ConsumeBytes(take.ConsumeIntInRange(0, 3))
        start = [(b":method", take.PickValueInList(METHODS)), (b":path", path)]
        return head(take, stream, [*start, (b":scheme", b"http"), (b":authority", b"a")])
    if kind < 6:
        size = take.PickValueInList([0, 3, 16_000])
        return frame(DATA, 0, stream, bytes(size)) * take.PickValueInList([0, 1, 4, 70]) + frame(
            DATA, take.ConsumeBool(), stream
        )
    if kind == 6:
        return head(take, stream, [])
    if kind == 7:
        number = take.PickValueInList([0, 7, 8, 100_000]).to_bytes(4)
        return frame(take.PickValueInList([RST_STREAM, WINDOW_UPDATE]), 0, stream, number)
    if kind == 8:
        return frame(GOAWAY, 0, 0, stream.to_bytes(4) + bytes(4))
    return take.ConsumeBytes(take.ConsumeIntInRange(0, 20))


async def connect(dialer, target, new, tls):
    apps.append(app := Socket(new()))
    app.feed(frame(SETTINGS, 0, 0))
    return app.protocol


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def play(take):
    client = Socket(Connection(server, Peer("127.0.0.1", "http")))
    client.feed(PREFACE + frame(SETTINGS, 0, 0))
    for _ in range(40):
        if not take.remaining_bytes():
            break
        from_app = take.ConsumeBool() and bool(apps)
        (apps[-1] if from_app else client).feed(next_frame(take, from_app))
        await turns(take.PickValueInList([10, 10, 1, 0]))
    client.close()
    await turns(10)
    while apps:
        apps.pop().close()
    async with asyncio.timeout(5):
        while client.protocol.tasks or gateway.proxy.streams:
            await turns(1)
    await turns(2)
    assert not server.clients and not server.buffers.used and not findings, findings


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
            "sidecar": {"app": f"h2c://127.0.0.1:{port.getsockname()[1]}"},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "admin": {"listen": "127.0.0.1:0"},
        }
        gateway = loop.run_until_complete(Gateway(load_config(None, settings)).__aenter__())
        server = gateway._listeners._servers["orchestrator"][1]
        atheris.Setup(
            sys.argv, lambda data: loop.run_until_complete(play(atheris.FuzzedDataProvider(data)))
        )
        atheris.Fuzz()
