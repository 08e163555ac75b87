"""The shape of each API's errors, and what a buyer may see of a server's own."""

import logging
import re
from collections.abc import Callable

from ce_gateway import Refusal
from ce_gateway.routing import encode_json
from ce_gateway_pricing.reading.fields import said_by

log = logging.getLogger(__name__)

ErrorShape = Callable[[Refusal], object]
#: Of a server's complaint about a request: the most that is passed on, and else its excerpt.
MAX_COMPLAINT, EXCERPT = 1024, 300
#: How servers' parsers begin to quote what the model wrote.
_QUOTES_OUTPUT = re.compile(rb"(?i)input_value|unexpected tokens|parse input|parsing tool|raw=")
_CLIENTS_FAULT = re.compile(rb'"code":\s*4\d\d\b|"type":\s*"invalid_request_error"')

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OPENAI_TYPES = _ANTHROPIC_TYPES | {
    402: "insufficient_quota",
    404: "invalid_request_error",
    413: "invalid_request_error",
}


def _type(refusal: Refusal, types: dict[int, str]) -> str:
    return types.get(
        refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error"
    )


def _openai_detail(refusal: Refusal) -> dict[str, object]:
    message = said_by(refusal)
    kind = _type(refusal, _OPENAI_TYPES)
    param = message.partition(":")[0] if refusal.reason == "bad_field" else None
    return {"message": message, "type": kind, "param": param, "code": refusal.reason}


def _beside_fields(refusal: Refusal, **own: object) -> dict[str, object]:
    """A 402 keeps its fields. To a Livepeer payer, an `error` beside them would void it."""
    fields = dict(refusal.fields or {})
    is_for_livepeer = refusal.status == 402 and "message" in fields and "error" not in fields
    return fields if is_for_livepeer else fields | own


def openai_error(refusal: Refusal) -> object:
    return _beside_fields(refusal, error=_openai_detail(refusal))


def anthropic_error(refusal: Refusal) -> object:
    error = {"type": _type(refusal, _ANTHROPIC_TYPES), "message": said_by(refusal)}
    body = _beside_fields(refusal, type="error", error=error)
    if refusal.reason == "underpaid":
        # The customers' offer names X-Api-Key, and Claude Code takes that for a failed login.
        body.pop("customers", None)
    return body


def ollama_error(refusal: Refusal) -> object:
    return _beside_fields(refusal, error=said_by(refusal))


def error_shape(path: str, is_anthropic: bool) -> ErrorShape:
    if path.startswith("/api/"):
        return ollama_error
    return anthropic_error if is_anthropic or path.startswith("/v1/messages") else openai_error


def openai_event(refusal: Refusal) -> bytes:
    return b"data: %b\n\n" % encode_json(openai_error(refusal))


def responses_event(refusal: Refusal) -> bytes:
    """Codex reads the response's `error`, and OpenAI's libraries raise at the event's own."""
    error = _openai_detail(refusal)
    code = error["type"] if refusal.status == 402 else error["code"]
    response = {"object": "response", "status": "failed", "error": error | {"code": code}}
    event = {"type": "response.failed", "response": response, "error": error}
    return b"event: response.failed\ndata: %b\n\n" % encode_json(event)


def anthropic_event(refusal: Refusal) -> bytes:
    return b"event: error\ndata: %b\n\n" % encode_json(anthropic_error(refusal))


def ollama_line(refusal: Refusal) -> bytes:
    return encode_json(ollama_error(refusal)) + b"\n"


def censored(written: Callable[[Refusal], bytes], call: str, status: int, error: bytes) -> bytes:
    """A server that fails at its own output quotes all of it, and errors are free.

    A complaint about the request is of use to the client, and comes before any output.
    """
    is_complaint = 400 <= status < 500 or (status < 400 and _CLIENTS_FAULT.search(error))
    text = f"the model's server has failed; the seller's log has its message, under {call}"
    if is_complaint and not _QUOTES_OUTPUT.search(error):
        if len(error) <= MAX_COMPLAINT:
            return error
        text = f"the model's server has refused this: {error[:EXCERPT].decode(errors='ignore')}"
    log.warning("the server's error for %s is kept from the buyer: %r", call, error)
    return written(Refusal(status if status >= 400 else 500, text, reason="app_error"))
