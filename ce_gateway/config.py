"""Loads the configuration: a TOML file, then the environment, then flags."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import create_model
from yarl import URL

from ce_gateway.addresses.hosts import names_loopback
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.loader import Plugins
from ce_gateway.settings import Listener, Section, SuppliedCertificate, sources
from ce_gateway.settings.core import CoreSettings, PluginSettings
from ce_gateway.store import play_money

S = TypeVar("S", bound=Section)


class LoadArguments(NamedTuple):
    """The arguments of `load_config`."""

    file: Path | None
    overrides: Mapping[str, Any]
    plugins: tuple[object, ...]


@dataclass(frozen=True)
class Config:
    core: CoreSettings
    plugins: Plugins
    loaded_from: LoadArguments
    #: Sections of plugin files that a reload has replaced. Open flows may still run that code.
    former: tuple[Section, ...] = ()

    def read_again(self) -> "Config":
        """As its files are now. Raises `ConfigError`."""
        return _load(self.loaded_from, False, self.plugins)

    def plugin_paths(self) -> list[Path]:
        given = (Path(each) for each in self.loaded_from.plugins if isinstance(each, str | Path))
        return [*given, *self.core.plugins.paths]

    def section(self, model: type[S]) -> S | None:
        """The section declared with `model`, or None if the operator wrote none."""
        values = (*vars(self.core).values(), *self.former)
        return next((value for value in values if isinstance(value, model)), None)

    def has_hook(self, name: str) -> bool:
        """Whether a plugin implements it, apart from objects that are registered in `startup`."""
        return self.plugins.implements(name)

    def listeners(self) -> dict[str, Listener]:
        """Every section that listens, by its name."""
        sections = [(name, value) for name, value in self.core if isinstance(value, Section)]
        sections += [(f"{name}.{key}", inner) for name, outer in sections for key, inner in outer]
        return {name: value for name, value in sections if isinstance(value, Listener)}

    def may_take_payments(self) -> bool:
        """An operator's plugin may add a rail as it starts, so only the start can tell then."""
        return self.plugins.has_others or any(self.plugins.call("takes_payments", self))

    def kind_of_money(self) -> str | None:
        """Play or real, if any rail says. Raises `ConfigError` if they differ."""
        return play_money.kind_of(self.plugins.call("takes_play_money", self))

    def is_public(self, listener: Listener) -> bool:
        """Whether other machines can reach it: directly, through the edge, or by a public URL."""
        if not listener.listen.is_loopback:
            return True
        if (edge := self.edge_before(listener)) and not edge.listen.is_loopback:
            return True
        return listener == self.core.orchestrator and bool(self.public_urls())

    def edge_before(self, listener: Listener) -> Listener | None:
        """This process's edge, if it has a route to the listener."""
        edge = self.core.edge
        ports = [URL(route.upstream).port for route in edge.routes] if edge else []
        return edge if listener.listen.port in ports else None

    def public_urls(self) -> dict[str, URL]:
        """The orchestrator's URLs for buyers that do not lead to loopback, by their settings."""
        found = {}
        for key in ("service_url", "api_origin_url", "proxy_url_template"):
            if text := getattr(self.core.orchestrator, key, None):
                url = URL(text.replace("{proxy}", "any"))
                if not names_loopback(url.raw_host or ""):
                    found[f"orchestrator.{key}"] = url
        return found


def load_config(
    file: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[object] = (),
    onlooker: bool = False,
) -> Config:
    """Read and check everything; nothing is created or dialled. Raises `ConfigError`.

    `overrides` has the file's shape and wins over it. `plugins` are paths, modules or objects.
    An `onlooker` runs no gateway and may lack its plugins, so it passes over their sections.
    """
    return _load(LoadArguments(file, overrides or {}, tuple(plugins)), onlooker, None)


def _load(loaded_from: LoadArguments, onlooker: bool, earlier: Plugins | None) -> Config:
    file, overrides, extra = loaded_from
    base = file.absolute().parent if file else Path.cwd()
    written = sources.read(file) if file else {}

    early = sources.merged(written, sources.environment(CoreSettings, strict=False), overrides)
    wanted = sources.validated(PluginSettings, early.get("plugins", {}), base, "plugins")
    loaded = Plugins(
        [*(Path(each) for each in extra if isinstance(each, str | Path)), *wanted.paths],
        wanted.disable,
        [each for each in extra if not isinstance(each, str | Path)],
        earlier,
    )

    model = _with_sections(loaded)
    if onlooker:
        known = model.model_fields
        written = {k: v for k, v in written.items() if k in known or not isinstance(v, dict)}
    sources.refuse_stray_keys(model, written)
    sources.refuse_inline_secrets(model, written)
    values = sources.merged(written, sources.environment(model, strict=not onlooker), overrides)
    if "sidecar" in values or values.get("apps"):
        values.setdefault("orchestrator", {})
    config = Config(sources.validated(model, values, base), loaded, loaded_from)
    for certificate in filter(None, loaded.call("supply_certificate", config)):
        for path in certificate.listeners:
            config = replace(config, core=_serving(config.core, path, certificate))
    if not onlooker:
        _refuse_shared_ports(config)
        loaded.call("check_settings", config)
        config.kind_of_money()
    return config


def _serving(section: S, path: str, certificate: SuppliedCertificate) -> S:
    """A copy in which the listener at `path`, such as "node.tunnel", has the certificate."""
    name, _, rest = path.partition(".")
    inner = getattr(section, name)
    changed = _serving(inner, rest, certificate) if rest else inner.serving(certificate)
    return section.model_copy(update={name: changed})


def _with_sections(plugins: Plugins) -> type[CoreSettings]:
    sections: dict[str, type[Section]] = {}
    for declared in plugins.call("declare_settings"):
        for name, section in declared.items():
            if name in sections or name in CoreSettings.model_fields:
                raise ConfigError(f"two plugins declare the section [{name}]; disable one")
            sections[name] = section
    return _model(tuple(sections.items()))


@lru_cache(4)
def _model(sections: tuple[tuple[str, type[Section]], ...]) -> type[CoreSettings]:
    """Building it is half the cost of a reload."""
    fields: dict[str, Any] = {name: (section | None, None) for name, section in sections}
    model: type[CoreSettings] = create_model("Settings", __base__=CoreSettings, **fields)
    return model


def _refuse_shared_ports(config: Config) -> None:
    for (first, ours), (second, theirs) in combinations(config.listeners().items(), 2):
        hosts = {each.listen.host.replace("localhost", "127.0.0.1") for each in (ours, theirs)}
        overlap = (
            len(hosts) == 1 or "::" in hosts or ("0.0.0.0" in hosts and ":" not in "".join(hosts))
        )
        if overlap and ours.listen.port == theirs.listen.port != 0:
            raise ConfigError(
                f"{second}.listen: [{first}] is on {ours.listen} too; choose another port"
            )
