"""The upstream of the proxy benchmarks. It does as little as it can, to leave the load its core."""

import asyncio
import base64
import hashlib
import random
import re
import sys

import uvloop

SMALL = b"x" * 1024
PIECE = b"x" * (64 << 10)
PIECES = 16384
BULK = len(PIECE) * PIECES
MESSAGE = b"x" * 64
#: One text frame each way. A mask of zeros leaves the payload as it is.
FRAME_TO_APP, FRAME_TO_CLIENT = b"\x81\xc0\0\0\0\0" + MESSAGE, b"\x81\x40" + MESSAGE
_OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nCache-Control: no-store\r\n"
_SMALL_ANSWER = _OK + b"Content-Length: 1024\r\n\r\n" + SMALL


TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":" word"}}],"id":"%s"}\n\n' % (b"c" * 100)
TOKEN_PAUSE = 0.1
_TOKEN_CHUNK = b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET /small"):
                writer.write(_SMALL_ANSWER)
            elif head.startswith(b"POST /small"):
                await reader.readexactly(len(SMALL))
                writer.write(_SMALL_ANSWER)
            else:
                await _other(head, reader, writer)
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def _other(head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    path = head.split(b" ", 2)[1]
    if path in (b"/download", b"/chunked"):
        chunked = path == b"/chunked"
        framing = b"Transfer-Encoding: chunked" if chunked else b"Content-Length: %d" % BULK
        writer.write(_OK + framing + b"\r\n\r\n")
        piece = chunk(PIECE) if chunked else PIECE
        for _ in range(PIECES):
            writer.write(piece)
            await writer.drain()
        writer.write(b"0\r\n\r\n" * chunked)
    elif path == b"/upload":
        left = BULK
        while left:
            left -= len(await reader.read(left) or await reader.readexactly(1))
        writer.write(_SMALL_ANSWER)
    elif path in (b"/events", b"/tokens"):
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n" + chunk(b"data: 1\n\n")
        )
        # Spread out, so that a proxy meets each event alone, as it does with a real model.
        await asyncio.sleep(random.random() * TOKEN_PAUSE * (path == b"/tokens"))
        while path == b"/tokens" and not writer.is_closing():
            writer.write(_TOKEN_CHUNK)
            await asyncio.sleep(TOKEN_PAUSE)
    elif key := re.search(rb"(?i)sec-websocket-key: (\S+)", head):
        digest = hashlib.sha1(key[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
        writer.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(digest)
        )
        while await reader.readexactly(len(FRAME_TO_APP)):
            writer.write(FRAME_TO_CLIENT)
    else:
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")


async def main(port: int) -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", port, backlog=8192, limit=1 << 20)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
