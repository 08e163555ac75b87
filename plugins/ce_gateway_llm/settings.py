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
    usd_per_million_cached_input: Rate | None = None
    usd_per_million_output: Rate | None = None
    max_output_tokens: int = Field(4096, ge=1, le=10**7)
    max_input_tokens: int | None = Field(None, ge=1, le=10**8)
    max_choices: int = Field(1, ge=1, le=128)
    chat_limit_name: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    apps: tuple[str, ...] = ()
    server: Literal["llama.cpp", "ollama", "vllm", "sglang", "other"] | None = None
    upstream_name: str | None = Field(None, min_length=1, max_length=1000)


class LlmSettings(Section):
    apps: tuple[str, ...] = ()
    models: dict[str, ModelSettings] = Field(min_length=1, max_length=1000)
    max_request: Size = written("32MiB")
    affinity: bool = True
    allow: tuple[Annotated[str, AfterValidator(_allowable)], ...] = ()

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
