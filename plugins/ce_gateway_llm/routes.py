"""The routes that LLM servers have."""

from collections.abc import Callable
from typing import NamedTuple

from ce_gateway import Refusal
from ce_gateway_llm.answers import errors, tallies
from ce_gateway_llm.servers import LLAMA_CPP, OLLAMA, ServerKind


class Route(NamedTuple):
    """How the calls to one path are bounded and counted."""

    #: None if the model does not run, so that the call is free.
    tally: type[tallies.Tally] | None
    #: The name of the output limit that every server obeys here. Embeddings have none.
    limit: str = ""
    #: Keys that may hold several prompts.
    batches: tuple[str, ...] = ()
    #: Whether a stream reports usage only when asked to.
    asks_for_usage: bool = False
    needs_model: bool = True
    #: Writes an error into a stream.
    error_event: Callable[[Refusal], bytes] = errors.openai_event
    #: The API's own limit, for a request that has none.
    default_limit: int | None = None
    #: The kind of server whose own API this is.
    server: ServerKind | None = None


CHAT = Route(tallies.OpenAI, "max_tokens", asks_for_usage=True)
MESSAGES = Route(tallies.Anthropic, "max_tokens", error_event=errors.anthropic_event)
#: The model writes a summary, whose length no field limits.
COMPACT = Route(tallies.Responses, "unstated", error_event=errors.responses_event)
RERANK = Route(tallies.OpenAI, batches=("documents", "texts"), needs_model=False)
SHOW = Route(None, server=OLLAMA)
_RESPONSES = COMPACT._replace(limit="max_output_tokens")
_EMBEDDINGS = Route(tallies.OpenAI, batches=("input", "content", "messages"))
_OLLAMA = Route(tallies.Ollama, "num_predict", error_event=errors.ollama_line, server=OLLAMA)
_LLAMA = Route(tallies.LlamaCpp, "n_predict", ("prompt",), True, False, server=LLAMA_CPP)
_LLAMA_EMBEDDINGS = _EMBEDDINGS._replace(needs_model=False, server=LLAMA_CPP)
_COUNTING = Route(None, needs_model=False)

METERED = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": CHAT,
    "/v1/completions": CHAT._replace(batches=("prompt",), default_limit=16),
    "/v1/embeddings": _EMBEDDINGS,
    "/v1/responses": _RESPONSES,
    "/responses": _RESPONSES,
    "/v1/responses/compact": COMPACT,
    "/v1/messages": MESSAGES,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"), RERANK),
    "/api/chat": _OLLAMA,
    "/api/generate": _OLLAMA,
    "/api/embed": _OLLAMA._replace(limit="", batches=("input",)),
    "/api/embeddings": _OLLAMA._replace(limit=""),
    "/completion": _LLAMA,
    "/completions": _LLAMA,
    "/infill": _LLAMA,
    "/embedding": _LLAMA_EMBEDDINGS,
    "/embeddings": _LLAMA_EMBEDDINGS,
    "/api/show": SHOW,
    "/v1/messages/count_tokens": _COUNTING,
    "/v1/responses/input_tokens": _COUNTING,
    "/tokenize": _COUNTING,
    "/detokenize": _COUNTING,
}
#: These may name what the server has stored.
RESPONSES = frozenset(path for path in METERED if "/responses" in path)
#: Each covers all below it.
LISTINGS = ("/v1/models", "/models", "/api/tags", "/api/ps")
HEALTH = frozenset({"/", "/health", "/v1/health", "/ping", "/api/version"})
