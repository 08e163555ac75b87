"""The models that are for sale, and what their tokens cost."""

import logging
from fractions import Fraction

from ce_gateway import Refusal
from ce_gateway.money import decimal_text
from ce_gateway_llm.settings import LlmSettings, ModelSettings

log = logging.getLogger(__name__)

#: Prices are whole parts of a dollar, so that a call's arithmetic is exact and quick.
PARTS_PER_USD = 10**18
_PARTS_PER_RATE = PARTS_PER_USD // 10**6
#: The bytes of a batch of embeddings, if the model's output has no price.
MAX_BATCH = 1 << 20
_EPOCH = "1970-01-01T00:00:00Z"


class Model:
    """`input`, `cached` and `output` are the prices of one token, in parts."""

    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name, self.settings = name, settings
        plain, cached = settings.usd_per_million_input, settings.usd_per_million_cached_input
        self.input = int(plain * _PARTS_PER_RATE)
        self.cached = self.input if cached is None else int(cached * _PARTS_PER_RATE)
        self.output = int((settings.usd_per_million_output or 0) * _PARTS_PER_RATE)
        self.generates = settings.usd_per_million_output is not None
        self.max_input, self.max_output = settings.max_input_tokens, settings.max_output_tokens
        self.max_batch = max(self.max_input, 0 if self.output else MAX_BATCH)
        choices = settings.max_choices
        self.largest_hold = max(
            self.hold(self.max_input * choices, self.max_output * choices),
            self.hold(self.max_batch, 0),
        )

    def hold(self, input_tokens: int, output_tokens: int) -> Fraction:
        parts = input_tokens * max(self.input, self.cached) + output_tokens * self.output
        return Fraction(parts, PARTS_PER_USD)

    def rates(self) -> dict[str, object]:
        def text(parts: int) -> str:
            return decimal_text(Fraction(parts, _PARTS_PER_RATE), 12)

        return {
            "usd_per_million_input": text(self.input),
            "usd_per_million_cached_input": text(self.cached),
            "usd_per_million_output": text(self.output) if self.generates else None,
            "max_input_tokens": self.max_input,
            "max_output_tokens": self.max_output if self.generates else 0,
        }

    def listing(self) -> dict[str, object]:
        """With the fields that OpenAI's, Anthropic's and Ollama's clients each want."""
        names = dict.fromkeys(("id", "name", "model", "display_name"), self.name)
        times = {"created": 0, "created_at": _EPOCH, "modified_at": _EPOCH}
        kinds = {"object": "model", "type": "model", "owned_by": "ce-gateway"}
        return {**names, **times, **kinds, "size": 0, "digest": "", "pricing": self.rates()}


class Catalog:
    def __init__(self, settings: LlmSettings) -> None:
        self._apps = settings.apps
        self._models = {name: Model(name, each) for name, each in settings.models.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._models

    def covers(self, app: str) -> bool:
        return not self._apps or app in self._apps

    def of(self, app: str) -> list[Model]:
        return [model for model in self._models.values() if _is_on(model, app)]

    def find(self, app: str, name: str) -> Model:
        # To Ollama, a name with no tag has the tag "latest".
        for spelling in (name, name.removesuffix(":latest"), f"{name}:latest"):
            if (model := self._models.get(spelling)) is not None and _is_on(model, app):
                return model
        text = f'model: "{name[:100]}" is not for sale here; /v1/models lists those that are'
        raise Refusal(404, text, reason="model_not_found")

    def describe(self) -> None:
        for model in self._models.values():
            plain, cached, output, *_ = model.rates().values()
            log.info(
                'model "%s" costs, for a million tokens: %s USD of input, %s of cached input%s',
                *(model.name, plain, cached),
                f", {output} of output" if model.generates else "; it only embeds",
            )
        apps = f"the app {' and '.join(self._apps)}" if self._apps else "every app"
        log.info("on %s, a route with no meter and no price rule is refused", apps)


def _is_on(model: Model, app: str) -> bool:
    return not model.settings.apps or app in model.settings.apps
