"""The routes that LLM servers have, and the shape of each API's errors."""

from collections.abc import Callable
from typing import NamedTuple

from ce_gateway import Refusal
from ce_gateway_llm import tallies

ErrorShape = Callable[[Refusal], object]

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


def _message(refusal: Refusal) -> str:
    text = (refusal.fields or {}).get("error")
    return (text if isinstance(text, str) else refusal.message).encode(errors="replace").decode()


def _type(refusal: Refusal, types: dict[int, str]) -> str:
    return types.get(
        refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error"
    )


# Each keeps the fields of a 402 beside its own, for clients that can pay.
def openai_error(refusal: Refusal) -> object:
    message = _message(refusal)
    param = message.partition(":")[0] if refusal.reason == "bad_field" else None
    error = {"message": message, "type": _type(refusal, _OPENAI_TYPES), "param": param}
    return {**(refusal.fields or {}), "error": error | {"code": refusal.reason}}


def anthropic_error(refusal: Refusal) -> object:
    error = {"type": _type(refusal, _ANTHROPIC_TYPES), "message": _message(refusal)}
    return {**(refusal.fields or {}), "type": "error", "error": error}


def ollama_error(refusal: Refusal) -> object:
    return {**(refusal.fields or {}), "error": _message(refusal)}


def error_shape(path: str, is_anthropic: bool) -> ErrorShape:
    if path.startswith("/api/"):
        return ollama_error
    return anthropic_error if is_anthropic or path.startswith("/v1/messages") else openai_error


class Route(NamedTuple):
    tally: type[tallies.Tally]
    #: The name of the output limit that every server obeys here. Embeddings have none.
    limit: str = ""
    #: Keys that may hold several prompts.
    batches: tuple[str, ...] = ()
    #: Whether a stream reports usage only when asked to.
    asks_for_usage: bool = False
    needs_model: bool = True


CHAT = Route(tallies.OpenAI, "max_tokens", asks_for_usage=True)
_COMPLETIONS = Route(tallies.OpenAI, "max_tokens", ("prompt",), asks_for_usage=True)
_RESPONSES = Route(tallies.Responses, "max_output_tokens")
_OLLAMA = Route(tallies.Ollama, "num_predict")
_LLAMA = Route(tallies.LlamaCpp, "n_predict", ("prompt",), needs_model=False)
_LLAMA_EMBEDDINGS = Route(tallies.OpenAI, batches=("input", "content"), needs_model=False)

METERED = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": CHAT,
    "/v1/completions": _COMPLETIONS,
    "/v1/embeddings": Route(tallies.OpenAI, batches=("input", "content")),
    "/v1/responses": _RESPONSES,
    "/responses": _RESPONSES,
    "/v1/messages": Route(tallies.Anthropic, "max_tokens"),
    "/api/chat": _OLLAMA,
    "/api/generate": _OLLAMA,
    "/api/embed": Route(tallies.Ollama, batches=("input",)),
    "/api/embeddings": Route(tallies.Ollama),
    "/completion": _LLAMA,
    "/completions": _LLAMA,
    "/infill": _LLAMA,
    "/embedding": _LLAMA_EMBEDDINGS,
    "/embeddings": _LLAMA_EMBEDDINGS,
}
#: Each covers all below it.
LISTINGS = ("/v1/models", "/models", "/api/tags")
HEALTH = frozenset({"/", "/health", "/v1/health", "/ping", "/api/version"})
