"""The `[llm]` section."""

from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ce_gateway.settings import Amount, Section, Size, written


def _rate(usd: Fraction) -> Fraction:
    if (usd * 10**12).denominator != 1:
        raise ValueError("is the price of a million tokens, with at most 12 decimals")
    return usd


def _allowable(name: str) -> str:
    if name in ("background", "response_fields"):
        raise ValueError(f'a call with "{name}" cannot be metered, so it cannot be allowed')
    return name.lower()


Rate = Annotated[Amount, AfterValidator(_rate)]


class ModelSettings(Section):
    usd_per_million_input: Rate
    """The price of a million input tokens. Prices have up to 12 decimals."""
    usd_per_million_cached_input: Rate | None = None
    """The price of input that the server read from its cache. The input price by default."""
    usd_per_million_output: Rate | None = None
    """The price of output. Without it, the model only embeds and reranks."""
    max_output_tokens: int = Field(4096, ge=1, le=10**7)
    """The longest answer. A request for more, or for no limit, gets this many, and its
    `thinking.budget_tokens` shrinks to match. `/v1/completions` with no limit gets the API's
    default of 16. vLLM and SGLang may refuse a prompt that leaves no room for its limit, so they
    get no limit for a request that has none and may be that long; its answer can fill the context,
    and is held and charged in full."""
    max_input_tokens: int | None = Field(None, ge=1, le=10**8)
    """The size of the context, and so the most that is held for a prompt. The server's own by
    default. If no server tells it, clients are told 131,072."""
    max_choices: int = Field(1, ge=1, le=128)
    """The most answers to one request: `n` or `best_of`, times the prompts in its list."""
    chat_limit_name: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The field in which the server gets a chat's limit. OpenAI's reasoning models want
    `max_completion_tokens`."""
    apps: tuple[str, ...] = ()
    """The apps that serve this model. By default all do, except those whose `paths` cover no LLM
    route."""
    server: Literal["llama.cpp", "ollama", "vllm", "sglang", "other"] | None = None
    """The kind of server, which by default is found by asking. Set it if a proxy hides that."""
    upstream_name: str | None = Field(None, min_length=1, max_length=1000)
    """The name by which your servers know the model, if it differs. Buyers see only the public
    name, in answers and in errors, and get 404 for this one. What the model itself writes is left
    as it is."""


class LlmSettings(Section):
    """Sells an LLM server's work by the token."""

    apps: tuple[str, ...] = ()
    """The apps that are LLM servers, all by default. Others are left alone, and so is one that no
    model can go to."""
    models: dict[str, ModelSettings] = Field(min_length=1, max_length=1000)
    """The models for sale, by the names that buyers use."""
    max_request: Size = written("32MiB")
    """The largest request. The default is enough for an image of 20 MB. One over 1 MiB is not read
    until its payer is known, unless one of the app's models is free. Its challenge asks for the
    whole context and the longest answer, or for a token a byte if it is a larger batch of
    embeddings."""
    affinity: bool = True
    """Send each conversation back to the runner that has it cached. It moves if that runner is
    full, or has over eight calls or half its capacity more in use than the least busy. Each replica
    remembers 50,000 conversations for each model."""
    allow: tuple[Annotated[str, AfterValidator(_allowable)], ...] = ()
    """Fields, headers and types of tool that would otherwise be dropped or refused, and `"urls"`
    for attachments by address. An allowed tool or address makes its call hold the whole context."""

    @property
    def has_a_price(self) -> bool:
        return any(
            each.usd_per_million_input
            or each.usd_per_million_cached_input
            or each.usd_per_million_output
            for each in self.models.values()
        )

    @model_validator(mode="after")
    def _models_are_on_our_apps(self) -> Self:
        for name, model in self.models.items():
            if self.apps and (strays := set(model.apps) - set(self.apps)):
                raise ValueError(f'model "{name}": add the app "{min(strays)}" to llm.apps')
        return self
