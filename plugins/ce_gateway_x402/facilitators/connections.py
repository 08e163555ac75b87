"""Small HTTP/1.1 requests to one origin, on connections that are kept.

Not aiohttp's client: a paid call makes two requests, which there cost more than all the rest of it.
"""

import asyncio
import ssl
from typing import cast

import httptools
from yarl import URL

from ce_gateway_x402.facilitators.interface import NoVerdict

MAX_ANSWER = 256 << 10
MAX_IDLE = 256
CONNECT_SECONDS = 5
#: Under the shortest common keep-alive, since a settlement that meets a close has no known outcome.
IDLE_SECONDS = 1.5
Answer = tuple[int, bytes]


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type, unused-ignore]
        self._answer: asyncio.Future[Answer] | None = None
        self._body, self._size = b"", 0
        self.idle_since = 0.0

    def ask(self, request: bytes, answer: asyncio.Future[Answer]) -> None:
        self._answer, self._body, self._size = answer, b"", 0
        self.transport.write(request)

    def fail(self, why: str) -> None:
        self.transport.abort()
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(NoVerdict(why))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        if self._answer is None or self._answer.done() or self._size > MAX_ANSWER:
            return self.fail(f"its answer is over {MAX_ANSWER} bytes")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail("its answer is not HTTP")

    def connection_lost(self, error: Exception | None) -> None:
        # An answer with no length ends here. One that was cut short will not parse as JSON.
        if self._body and error is None:
            self._finish()
        self.fail("it closed the connection")

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._finish()
            if not self._parser.should_keep_alive():
                self.transport.close()

    def _finish(self) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), self._body))


class Connections:
    """The caller bounds how many requests are made at once."""

    def __init__(self, url: URL, tls: ssl.SSLContext | None) -> None:
        self._url, self._tls = url, tls
        self._loop = asyncio.get_running_loop()
        self._idle: list[_Connection] = []

    async def ask(self, request: bytes, seconds: float) -> Answer:
        """Raises `NoVerdict`. Nothing is sent twice."""
        loop = self._loop
        connection = self._reuse() or await self._connect()
        answer: asyncio.Future[Answer] = loop.create_future()
        timer = loop.call_later(seconds, connection.fail, "it did not answer in time")
        try:
            connection.ask(request, answer)
            result = await answer
        except BaseException:
            connection.transport.abort()
            raise
        finally:
            timer.cancel()
        if len(self._idle) < MAX_IDLE:
            connection.idle_since = loop.time()
            self._idle.append(connection)
        else:
            connection.transport.close()
        return result

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _reuse(self) -> _Connection | None:
        oldest = self._loop.time() - IDLE_SECONDS
        while self._idle:
            connection = self._idle.pop()
            if connection.idle_since > oldest and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> _Connection:
        host, port = self._url.raw_host or "", self._url.port or 0
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                made = await self._loop.create_connection(_Connection, host, port, ssl=self._tls)
        except OSError as error:
            raise NoVerdict(f"cannot connect: {str(error) or 'timed out'}", sent=False) from None
        if made[0].is_closing():
            raise NoVerdict("it closed the connection", sent=False)
        return made[1]
