"""Reading requests. Every refusal names its field."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import TypeVar

import msgspec
from aiohttp import web

from ce_gateway import Refusal
from ce_gateway_credits.values import parse_amount, parse_hex
from ce_gateway_node import grants
from ce_gateway_node.ledger.records import Attempt

T = TypeVar("T")

#: A decimal string or a JSON integer. A JSON fraction is refused before it can become a float.
Amount = int | str
MAX_KEY = 256


def field(name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise Refusal(400, f"{name}: {error}", reason="bad_field") from None


def amount(name: str, value: Amount) -> int:
    return field(name, parse_amount, str(value))


def hex_id(name: str, text: str, size: int = 32) -> str:
    return field(name, lambda digits: parse_hex(digits, size), text).hex()


def grant(name: str, token: str | None) -> str | None:
    if not token:
        return None
    field(name, grants.parse, token)
    return token.strip()


def query_number(request: web.BaseRequest, name: str, default: int) -> int:
    text = request.query.get(name)
    if text is not None and not re.fullmatch(r"[0-9]{1,20}", text):
        raise Refusal(400, f"{name}: must be a whole number", reason="bad_field")
    return default if text is None else int(text)


def attempt(request: web.BaseRequest, meaning: object) -> Attempt | None:
    """`meaning` is the request as it was understood, so a retry need not match byte for byte."""
    key = request.headers.get("Idempotency-Key")
    if key is None:
        return None
    if not 0 < len(key) <= MAX_KEY:
        raise Refusal(
            400, f"Idempotency-Key: must be 1 to {MAX_KEY} characters", reason="bad_field"
        )
    digests = (sha256(key.encode(errors="surrogateescape")), sha256(msgspec.json.encode(meaning)))
    return Attempt(*(each.hexdigest() for each in digests))
