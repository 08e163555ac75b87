"""An LLM server that takes no time: the same chat answer, or a stream of the same event."""

import asyncio
import re
import sys

import uvloop

EVENTS, ANSWER_TOKENS = 1000, 56
_ABOUT = (
    b'"created":1798554873,"id":"chatcmpl-aRdsNjgOSISm7uCnGH0UdBh8zK7DnDMK","model":"bench",'
    b'"system_fingerprint":"b1-3c585b3","object":"chat.completion%s"'
)
_USAGE = b'"usage":{"completion_tokens":%d,"prompt_tokens":37,"total_tokens":%d}'
TEXT = b"The capital of France is Paris. " * 8
ANSWER = b'{"choices":[{"finish_reason":"stop","index":0,"message":%s}],%s,%s}' % (
    b'{"role":"assistant","content":"%s"}' % TEXT,
    _ABOUT % b"",
    _USAGE % (ANSWER_TOKENS, ANSWER_TOKENS + 37),
)
EVENT = b'data: {"choices":[{"finish_reason":null,"index":0,"delta":%s}],%s}\n\n' % (
    b'{"content":" capital"}',
    _ABOUT % b".chunk",
)
LAST = b'data: {"choices":[],%s}\n\ndata: [DONE]\n\n' % (_USAGE % (EVENTS, EVENTS + 37))
#: Long enough that a proxy meets each event alone, as it does with a real model.
PAUSE = 0.004
_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_OK = b"HTTP/1.1 200 OK\r\nContent-Type: "


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    whole = _OK + b"application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(ANSWER), ANSWER)
    event = _chunk(EVENT)
    try:
        while True:
            length = _LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
            body = await reader.readexactly(int(length[1]) if length else 0)
            if b'"stream":true' not in body[-200:]:
                writer.write(whole)
                continue
            writer.write(_OK + b"text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(EVENTS):
                await asyncio.sleep(PAUSE)
                writer.write(event)
            writer.write(_chunk(LAST) + _chunk(b""))
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
