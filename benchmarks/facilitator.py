"""An x402 facilitator that approves and settles everything at once."""

import asyncio
import re
import sys

import uvloop

TRANSACTION = "0x" + "ab" * 32
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)\r\n")
_BODIES = {
    b"/verify": b'{"isValid":true}',
    b"/settle": b'{"success":true,"transaction":"%s"}' % TRANSACTION.encode(),
    b"/supported": b'{"kinds":[{"scheme":"exact","network":"eip155:84532"}]}',
}


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if length := _LENGTH.search(head):
                await reader.readexactly(int(length[1]))
            body = _BODIES[head.split(b" ", 2)[1]]
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port: int) -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
