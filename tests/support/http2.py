"""An HTTP/2 client whose frames are the test's, and as much of aiohttp's client as tests use."""

import asyncio
import json as jsonlib
from contextlib import asynccontextmanager, suppress
from http.cookies import SimpleCookie
from ssl import CERT_NONE, create_default_context

import aiohttp
import ngh2
from multidict import CIMultiDict
from yarl import URL


def _headers(fields):
    return CIMultiDict((n.decode(), v.decode("utf-8", "surrogateescape")) for n, v in fields)


def _fields(headers):
    pairs = headers.items() if hasattr(headers, "items") else headers
    return [(name.encode(), value.encode("utf-8", "surrogateescape")) for name, value in pairs]


class Stream:
    """It reopens its window only as it is read. `code` is how it closed."""

    def __init__(self, client, id):
        self.client, self.id = client, id
        self.status = self.headers = self.trailers = self.code = None
        self.interim, self.buffer, self.complete = [], bytearray(), False
        self.content, self._whole, self.total_bytes = self, None, 0

    @property
    def ok(self):
        return self.status < 400

    @property
    def cookies(self):
        return SimpleCookie("; ".join(self.headers.getall("Set-Cookie")))

    async def head(self):
        await self.client.until(lambda: self.status or self.code is not None)
        if not self.status:
            raise aiohttp.ServerDisconnectedError(f"reset with {self.code}")
        return self

    async def closed(self):
        await self.client.until(lambda: self.code is not None)
        return self.code

    async def send(self, data, end=False):
        engine = self.client.engine
        engine.send_data(self.id, data, end_stream=end)
        self.client.flush()
        await self.client.until(lambda: not engine.queued_body_size(self.id))

    def end(self, trailers=None):
        if trailers:
            self.client.engine.send_trailers(self.id, _fields(trailers))
        else:
            self.client.engine.end_stream(self.id)
        self.client.flush()

    async def readany(self, most=None):
        await self.client.until(lambda: self.buffer or self.complete or self.code is not None)
        if not self.buffer and not self.complete:
            raise aiohttp.ClientPayloadError(f"reset with {self.code}")
        data = bytes(self.buffer[:most])
        del self.buffer[:most]
        with suppress(ngh2.NGH2Error):
            self.client.engine.acknowledge_received_data(len(data), self.id)
            self.client.flush()
        return data

    async def readexactly(self, size):
        data = bytearray()
        while len(data) < size:
            data += (more := await self.readany(size - len(data)))
            assert more
        return bytes(data)

    async def readuntil(self, end=b"\n"):
        data = b""
        while not data.endswith(end) and (more := await self.readany(1)):
            data += more
        return data

    readline = readuntil

    async def read(self):
        if self._whole is None:
            self._whole = b"".join([part async for part in self.iter_any()])
        return self._whole

    async def iter_any(self):
        while part := await self.readany():
            yield part

    async def text(self):
        return (await self.read()).decode()

    async def json(self):
        return jsonlib.loads(await self.read())

    def close(self):
        with suppress(ngh2.NGH2Error):
            self.client.engine.reset_stream(self.id)
            self.client.flush()


class Client(asyncio.Protocol):
    def __init__(self, url):
        self.url, self.streams, self.goaways, self.lost = URL(url), {}, [], False
        limits = {"max_send_header_block_length": 1 << 20, "peer_max_concurrent_streams": 10_000}
        config = ngh2.Configuration(auto_window_update=False, **limits)
        self.engine = ngh2.Connection(ngh2.Role.CLIENT, config)
        self.engine.initiate_connection()
        self.engine.set_local_window_size(1 << 30)
        self.settings, self._changed = None, asyncio.Event()

    @classmethod
    async def dial(cls, url, ssl=None):
        loop, url = asyncio.get_running_loop(), URL(url)
        return (await loop.create_connection(lambda: cls(url), url.host, url.port, ssl=ssl))[1]

    def open(self, path="/", method="GET", headers=(), end=True):
        """`path` is below that of the connection's URL."""
        given = CIMultiDict(headers)
        start = {
            ":method": method,
            ":scheme": self.url.scheme,
            ":authority": given.pop("Host", self.url.raw_authority),
            ":path": self.url.raw_path.rstrip("/") + path,
        }
        id = self.engine.send_request(_fields(start) + _fields(given), end_stream=end)
        self.streams[id] = stream = Stream(self, id)
        self.flush()
        return stream

    async def until(self, probe):
        async with asyncio.timeout(30):
            while not probe():
                self._changed.clear()
                await self._changed.wait()

    def flush(self):
        if not self.transport.is_closing():
            self.transport.write(self.engine.data_to_send())

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, exc):
        self.lost = True
        for stream in self.streams.values():
            stream.code = -1 if stream.code is None else stream.code
        self._changed.set()

    def data_received(self, data):
        with suppress(ngh2.ConnectionStateError):
            self.engine.receive_data(data)
        self.flush()
        for event in self.engine.events():
            stream = self.streams.get(getattr(event, "stream_id", 0))
            match event:
                case ngh2.SettingsReceived(settings):
                    self.settings = dict(settings)
                case ngh2.GoAwayReceived(last, code):
                    self.goaways.append((last, code))
                case ngh2.InformationalResponseReceived(_, fields):
                    stream.interim.append(_headers(fields))
                case ngh2.ResponseReceived(_, fields, end):
                    stream.headers, stream.complete = _headers(fields), end
                    stream.status = int(stream.headers.pop(":status"))
                case ngh2.DataReceived(_, part, end):
                    stream.buffer += part
                    stream.total_bytes += len(part)
                    stream.complete = end
                case ngh2.TrailersReceived(_, fields):
                    stream.trailers, stream.complete = _headers(fields), True
                case ngh2.StreamClosed(_, code):
                    stream.code = code
        self._changed.set()


@asynccontextmanager
async def connect(url, ssl=None):
    client = await Client.dial(url, ssl)
    try:
        yield client
    finally:
        client.transport.abort()


class Session:
    """Stands in for an aiohttp session. WebSockets go through `http1`, as a browser's would."""

    def __init__(self, http1):
        self.ws_connect = http1.ws_connect
        self._clients, self._uploads = {}, []
        self._dialing = asyncio.Lock()

    def __getattr__(self, method):
        return lambda url, **options: self.request(method.upper(), url, **options)

    async def request(
        self, method, url, headers=(), data=None, json=None, params=None, ssl=None, **others
    ):
        assert others.keys() <= {"allow_redirects", "timeout"} and not others.get("allow_redirects")
        url, headers = URL(url).extend_query(params or {}), CIMultiDict(headers or ())
        if json is not None:
            data, headers["Content-Type"] = jsonlib.dumps(json), "application/json"
        if isinstance(data, str):
            data = data.encode()
        if isinstance(data, bytes):
            headers["Content-Length"] = str(len(data))
        client = await self._client(url.origin(), ssl)
        stream = client.open(url.raw_path_qs, method, headers, end=data is None)
        stream.url = url
        if isinstance(data, bytes):
            client.engine.send_data(stream.id, data, end_stream=True)
            client.flush()
        elif data is not None:
            self._uploads.append(asyncio.create_task(self._upload(stream, data)))
        try:
            return await stream.head()
        except asyncio.CancelledError:
            stream.close()
            raise

    async def close(self):
        for upload in self._uploads:
            upload.cancel()
        for clients in self._clients.values():
            for client in clients:
                client.transport.abort()

    async def _client(self, origin, ssl):
        if ssl is False:  # aiohttp's way to take any certificate.
            ssl = create_default_context()
            ssl.check_hostname, ssl.verify_mode = False, CERT_NONE
        async with self._dialing:
            clients = self._clients.setdefault(origin, [])
            if not clients or clients[-1].lost or len(clients[-1].streams) >= 200:
                clients.append(await Client.dial(origin, ssl))
            return clients[-1]

    async def _upload(self, stream, parts):
        with suppress(ngh2.NGH2Error):
            async for part in parts:
                await stream.send(part)
            stream.end()
