"""Reading a request's body."""

import asyncio
import re
from typing import Protocol, cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.web_protocol import RequestPayloadError

from ce_gateway.errors import Refusal


class _Connection(Protocol):
    def invite(self) -> None: ...


def invite_body(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`. Call it only once the body is wanted."""
    cast(_Connection, request.protocol).invite()


async def read_some(body: StreamReader) -> bytes:
    """The next bytes of a request body, or none at its end."""
    try:
        return await body.readany()
    except (RequestPayloadError, HttpProcessingError) as error:
        text = f"malformed request body: {parser_cause(getattr(error, 'message', str(error)))}"
        raise Refusal(400, text, reason="bad_framing") from None


async def read_whole(request: web.BaseRequest, limit: int, seconds: float, too_large: int) -> bytes:
    body = request.content
    parts: list[bytes] = []
    if body.is_eof():
        parts.append(body.read_nowait())
        size = len(parts[0])
    elif (size := request.content_length or 0) <= limit:
        invite_body(request)
        size = 0
        try:
            async with asyncio.timeout(seconds):
                while size <= limit and (part := await read_some(body)):
                    parts.append(part)
                    size += len(part)
        except TimeoutError:
            raise Refusal(408, f"the body took over {seconds:g} s", reason="body_timeout") from None
    if size > limit:
        raise Refusal(too_large, f"the body is larger than {limit} bytes", reason="body_too_large")
    return b"".join(parts)


def parser_cause(message: str) -> str:
    """aiohttp's reason, without the bytes of the request that it quotes."""
    return " ".join(re.split(r"""\s+b['"]""", message, maxsplit=1)[0].split()).rstrip(":")[:120]
