"""A gRPC call fails with the HTTP status 200. This reads such a failure as its HTTP twin."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote

from ce_gateway.routing import encode_json
from ce_gateway_payer.answers import REFUSAL, Answer

_STATUS, _MESSAGE, _CHALLENGE = "grpc-status", "grpc-message", "gateway-challenge-bin"
#: For a gateway's own refusals, by their gRPC codes.
_HTTP_STATUSES = {"3": 400, "5": 404, "7": 403, "8": 429, "9": 402, "10": 409, "14": 503, "16": 401}


def has_failed(fields: Mapping[str, str] | None) -> bool:
    """`fields` are an answer's headers or its trailers."""
    return fields is not None and fields.get(_STATUS, "0").strip() != "0"


def as_http(headers: Mapping[str, str]) -> Answer:
    status = _HTTP_STATUSES.get(headers[_STATUS], 500) if REFUSAL in headers else 500
    with suppress(KeyError, ValueError):
        return Answer(status, headers, base64.b64decode(headers[_CHALLENGE] + "=="))
    message = unquote(headers.get(_MESSAGE, "")).encode(errors="replace").decode()
    return Answer(status, headers, encode_json({"error": message}))
