"""HTTP by hand, for tests in which the bytes matter."""

import asyncio
import re
from contextlib import asynccontextmanager

from yarl import URL


@asynccontextmanager
async def connect(url):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port, limit=1 << 20)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def read_head(reader):
    """Without the request's id, which differs each time."""
    return re.sub(rb"X-Request-Id: [\w-]+\r\n", b"", await reader.readuntil(b"\r\n\r\n"))


async def read_message(reader):
    """The head, and a body of its Content-Length."""
    head = await read_head(reader)
    _, found, rest = head.lower().partition(b"\r\ncontent-length:")
    return head, await reader.readexactly(int(rest.split(b"\r\n")[0]) if found else 0)


async def send(url, request):
    async with connect(url) as (reader, writer):
        writer.write(request)
        return await read_message(reader)


def status(head):
    return int(head.split()[1])
