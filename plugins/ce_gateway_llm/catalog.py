"""The models that are for sale, and what their tokens cost."""

import logging
from fractions import Fraction
from functools import lru_cache

from ce_gateway import Refusal
from ce_gateway.gateway import Config, configured_apps
from ce_gateway.money import PARTS_PER_USD, Units, decimal_text
from ce_gateway_llm.routes import METERED
from ce_gateway_llm.servers import SERVERS, ServerKind
from ce_gateway_llm.settings import LlmSettings, ModelSettings

log = logging.getLogger(__name__)

#: Prices are whole parts of a dollar, so that a call's arithmetic is exact and quick.
_PARTS_PER_RATE = PARTS_PER_USD // 10**6
#: The context of a model for which neither a setting nor its servers give one.
USUAL_CONTEXT = 131_072
MAX_HOSTS = 4096
ROOT = ""


class Model:
    """A model that is for sale.

    `input`, `cached` and `output` are the prices of one token, in parts.
    """

    def __init__(self, name: str, settings: ModelSettings, allowed: frozenset[str]) -> None:
        self.name, self.settings, self.allowed = name, settings, allowed
        self.server = None if settings.server is None else SERVERS[settings.server]
        self.upstream_name = settings.upstream_name or name
        plain, cached = settings.usd_per_million_input, settings.usd_per_million_cached_input
        self.input = int(plain * _PARTS_PER_RATE)
        self.cached = self.input if cached is None else int(cached * _PARTS_PER_RATE)
        self.output = int((settings.usd_per_million_output or 0) * _PARTS_PER_RATE)
        self.generates = settings.usd_per_million_output is not None
        self.max_output = settings.max_output_tokens
        self.is_free = not (self.input or self.cached or self.output)
        #: The kind and the context of each runner that has it.
        self._hosts: dict[str, tuple[ServerKind, int | None]] = {}
        self._measure()

    def runs_on(self, runner_id: str, server: ServerKind, context: int | None) -> None:
        if self._hosts.get(runner_id) != (host := (self.server or server, context)):
            self._hosts[runner_id] = host
            if len(self._hosts) > MAX_HOSTS:
                del self._hosts[next(iter(self._hosts))]
            self._measure()

    def _measure(self) -> None:
        hosts = set(self._hosts.values())
        choices = self.settings.max_choices
        contexts = [context or 0 for _, context in hosts]
        context = self.settings.max_input_tokens or (all(contexts) and max(contexts, default=0))
        self.knows_context, self.max_input = bool(context), context or USUAL_CONTEXT
        #: Those of the servers that refuse a limit which the prompt leaves no room for.
        self.strict_contexts = [size for kind, size in hosts if size and kind.refuses_overflow]
        self.runs_formats_twice = any(kind.runs_formats_twice for kind, _ in hosts)
        longest = max([self.max_output, *self.strict_contexts])
        self.largest_hold = self.hold(self.max_input * choices, longest * choices)

    def hold(self, input_tokens: int, output_tokens: int) -> Fraction:
        parts = input_tokens * max(self.input, self.cached) + output_tokens * self.output
        return Fraction(parts, PARTS_PER_USD)

    def rates(self, discount: Units = 0) -> dict[str, object]:
        def text(parts: int) -> str:
            return decimal_text(Fraction(parts, _PARTS_PER_RATE) * (1 - discount), 16)

        return {
            "usd_per_million_input": text(self.input),
            "usd_per_million_cached_input": text(self.cached),
            "usd_per_million_output": text(self.output) if self.generates else None,
            "max_input_tokens": self.max_input,
            "max_output_tokens": self.max_output if self.generates else 0,
        }


class Catalog:
    """The models of each app.

    In its methods, the app `ROOT` stands for all the apps at the gateway's root.
    """

    def __init__(self, settings: LlmSettings, config: Config | None = None) -> None:
        self._apps = settings.apps
        allowed = frozenset(settings.allow)
        self._models = {name: Model(name, each, allowed) for name, each in settings.models.items()}
        self.has_public_names = any(each.upstream_name for each in settings.models.values())
        names = (model.upstream_name for model in self._models.values())
        self.upstream_names = {spelling for name in names for spelling in spellings(name)}
        self.covers = lru_cache(4096)(self._covers)
        self.has_free_model = lru_cache(4096)(self._has_free_model)
        self.configure(config)

    def configure(self, config: Config | None) -> None:
        apps = configured_apps(config) if config else {}
        self._elsewhere = {name for name, app in apps.items() if not _may_be_llm(app.paths)}
        ours = config and config.core.orchestrator
        may_join = ours and (ours.bootstrap_secret or ours.runners_file)
        #: Those that can only ever have one runner, so that to name one is to name its server.
        self.lone_apps = {
            name
            for name, app in apps.items()
            if len(getattr(app, "runners", ())) < 2 and not may_join
        }
        self.covers.cache_clear()
        self.has_free_model.cache_clear()
        #: The apps at the root that have models.
        self.root_apps = [name for name in apps if self.covers(name)]
        self._at_root = {
            name: model
            for name, model in self._models.items()
            if any(self.goes_to(model, app) for app in self.root_apps)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._models

    def __len__(self) -> int:
        return len(self._models)

    def get(self, name: str) -> Model | None:
        return self._models.get(name)

    def goes_to(self, model: Model, app: str) -> bool:
        if named := model.settings.apps or self._apps:
            return app in named
        return app not in self._elsewhere

    def of(self, app: str) -> list[Model]:
        if app == ROOT:
            return list(self._at_root.values())
        return [model for model in self._models.values() if self.goes_to(model, app)]

    def find(self, app: str, name: str) -> Model:
        if app == ROOT and (model := self._at_root.get(name)) is not None:
            return model
        for spelling in spellings(name):
            model = (self._at_root if app == ROOT else self._models).get(spelling)
            if model is not None and (app == ROOT or self.goes_to(model, app)):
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
        log.info("on an app that has a model, a route with no meter and no price rule is refused")

    def _has_free_model(self, app: str) -> bool:
        return any(model.is_free for model in self.of(app))

    def _covers(self, app: str) -> bool:
        return app in self._apps or any(self.goes_to(each, app) for each in self._models.values())


def spellings(name: str) -> tuple[str, ...]:
    """To Ollama, a name with no tag has the tag "latest"."""
    return name, name.removesuffix(":latest"), f"{name}:latest"


def _may_be_llm(paths: tuple[str, ...]) -> bool:
    """Not so if an app takes only some paths, and no model is called on any of them."""
    return not paths or any(
        f"{route}/".startswith(f"{path}/") for path in paths for route in METERED
    )
