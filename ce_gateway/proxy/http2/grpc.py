"""What the gateway itself says to a gRPC client, which reads neither statuses nor bodies."""

import base64
import re
from urllib.parse import quote

import msgspec
from multidict import CIMultiDict, MultiMapping

from ce_gateway.errors import REFUSAL, Refusal
from ce_gateway.flow import Response
from ce_gateway.routing.router import CLIENT_LEFT

STATUS, MESSAGE = "grpc-status", "grpc-message"
#: The JSON body of a 402.
CHALLENGE = "gateway-challenge-bin"
UNKNOWN, UNIMPLEMENTED, INTERNAL = 2, 12, 13
#: Stock clients take 8 KiB of metadata.
MAX_MESSAGE, MAX_CHALLENGE = 512, 3072
_CODES = {
    400: 3,  # INVALID_ARGUMENT
    401: 16,  # UNAUTHENTICATED
    402: 9,  # FAILED_PRECONDITION
    403: 7,  # PERMISSION_DENIED
    404: 5,  # NOT_FOUND
    405: UNIMPLEMENTED,
    408: 4,  # DEADLINE_EXCEEDED
    409: 10,  # ABORTED
    410: 5,
    413: 8,  # RESOURCE_EXHAUSTED
    429: 8,
    431: 8,
    500: INTERNAL,
    501: UNIMPLEMENTED,
    502: 14,  # UNAVAILABLE
    503: 14,
    504: 4,
}
_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_TYPE = re.compile(r"application/grpc(?:$|[+;])", re.IGNORECASE)
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


def is_grpc(content_type: str) -> bool:
    """gRPC-Web is not: it has its status in the body, and works on any version of HTTP."""
    return _TYPE.match(content_type) is not None


def timeout(headers: MultiMapping[str]) -> float | None:
    """In seconds. The app must not read a deadline where the gateway has read none."""
    if not (stated := headers.getall("grpc-timeout", ())):
        return None
    if (found := _TIMEOUT.fullmatch(",".join(stated))) is None:
        raise Refusal(400, 'grpc-timeout must be like "30S" or "500m"', reason="bad_framing")
    return int(found[1]) * _SECONDS[found[2]]


def status_of(refusal: Refusal) -> CIMultiDict[str]:
    """The trailers of a call that is cut short."""
    if refusal.status == CLIENT_LEFT:
        # A client that can still be told has not left: the gateway has cancelled the call.
        refusal = Refusal(503, "the gateway has ended the call", reason="shutdown")
    # Its session has ended, but what it asked for was there.
    status = 503 if refusal.status in (404, 410) else refusal.status
    fields = _status(status, refusal.reason, refusal.message)
    fields[REFUSAL] = refusal.header_value
    return fields


def in_place_of(response: Response, body: bytes) -> CIMultiDict[str]:
    """The headers of a trailers-only answer that says what this HTTP error does."""
    headers = response.headers.copy()
    status = response.status_code
    headers.popall("Content-Encoding", None)
    headers["Content-Type"] = "application/grpc"
    headers.update(_status(status, headers.get(REFUSAL, ""), _message(body) or f"HTTP {status}"))
    if status == 402 and 0 < len(body) <= MAX_CHALLENGE:
        headers[CHALLENGE] = base64.b64encode(body).decode().rstrip("=")
    return headers


def _status(status: int, reason: str, message: str) -> CIMultiDict[str]:
    code = UNIMPLEMENTED if reason == "no_route" else _CODES.get(status, UNKNOWN)
    text = quote(message.encode(errors="replace")[:MAX_MESSAGE], _PRINTABLE)
    return CIMultiDict({STATUS: str(code), MESSAGE: text})


def _message(body: bytes) -> str:
    """The text of an error in any of the shapes that the gateway's APIs give it."""
    try:
        found = msgspec.json.decode(body[: 64 << 10])
    except (ValueError, RecursionError):
        return body[:MAX_MESSAGE].decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return found if isinstance(found, str) else ""
