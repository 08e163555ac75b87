"""Small bodies: read within a limit, and exact JSON in and out."""

import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from aiohttp import ClientResponse, web

from ce_gateway.errors import Refusal
from ce_gateway.routing.incoming import read_whole

T = TypeVar("T")

MAX_BODY = 1 << 20
MAX_DEPTH = 1000
BODY_TIMEOUT = 5.0

encode_json = msgspec.json.Encoder(decimal_format="number").encode
_decode_json = msgspec.json.Decoder(float_hook=Decimal).decode


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    """`Decimal` is written as an exact JSON number."""
    return web.Response(
        body=encode_json(value), status=status, headers=headers, content_type="application/json"
    )


async def read_body(request: web.BaseRequest, limit: int = MAX_BODY, too_large: int = 400) -> bytes:
    """Read a control body within five seconds, or raise `Refusal`."""
    return await read_whole(request, limit, BODY_TIMEOUT, too_large)


async def read_answer(response: ClientResponse, limit: int = MAX_BODY) -> bytes:
    """Read a peer's answer. Raises ValueError past `limit` bytes, counted after decompression."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise ValueError(f"its answer is larger than {limit / (1 << 20):g} MiB")
    return bytes(body)


def limit_recursion() -> None:
    """The recursion limit is all that bounds nesting in the C decoders.

    A plugin that imports eth-account raises it so far that deep JSON would overflow the real stack.
    """
    if sys.getrecursionlimit() > MAX_DEPTH:
        sys.setrecursionlimit(MAX_DEPTH)


def parse_json(body: bytes, shape: type[T] | None = None) -> T | Any:
    """Decode JSON, with fractions as `Decimal`, or raise a 400 `Refusal` that names the fault."""
    limit_recursion()
    try:
        return _decode_json(body) if shape is None else msgspec.json.decode(body, type=shape)
    except RecursionError:
        raise Refusal(400, "the JSON is nested too deeply", reason="bad_json") from None
    except (ValueError, ArithmeticError, msgspec.MsgspecError) as error:
        raise Refusal(400, f"invalid JSON body: {error}", reason="bad_json") from None


async def read_json(request: web.BaseRequest, shape: type[T]) -> T:
    value: T = parse_json(await read_body(request), shape)
    return value
