"""The apps and static runners of a configuration, checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import product
from typing import NamedTuple

from ce_gateway.apps.configured.static import SIDECAR_ID, StaticRunner, app_name, static_runners
from ce_gateway.apps.spec import SINGLE_SHOT
from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.settings import suggestion
from ce_gateway.settings.core import AppKeys, CoreSettings, PoolSettings, SidecarSettings


class Layout(NamedTuple):
    runners: list[StaticRunner]
    #: The apps at the root, by name.
    apps: dict[str, AppKeys]
    #: The paths that go by model, each with the apps that have models.
    model_routes: dict[str, Sequence[str]]


def read_layout(config: Config) -> Layout:
    """Raises `ConfigError`."""
    core = config.core
    apps = configured_apps(config)
    runners = static_runners(core)
    declared = config.plugins.call("declare_model_routes", config)
    routes = {path: names for each in declared for path, names in each.items() if names}
    _refuse_overlaps(core, {name for names in routes.values() for name in names})
    served = {each.spec.app for each in runners if each.spec.mode == SINGLE_SHOT}
    for name in apps:
        if name not in served and not _takes_heartbeats(core):
            example = 'runners = [{ url = "http://127.0.0.1:8080" }]'
            raise ConfigError(f"apps.{name}.runners: the app has no runner; add one: {example}")
    if core.orchestrator is not None and not _takes_heartbeats(core):
        _require_members(core.orchestrator.pools, runners)
    return Layout(runners, apps, routes)


def _require_members(pools: Mapping[str, PoolSettings], runners: list[StaticRunner]) -> None:
    """A misspelt member would escape its pool's limit. One that is only absent does no harm."""
    ids = {each.id for each in runners}
    apps = {each.spec.app for each in runners}
    for name, pool in pools.items():
        for kind, named, known in (("runner", pool.runners, ids), ("app", pool.apps, apps)):
            for each in sorted(set(named) - known):
                for nearest in get_close_matches(each.lower(), known - set(named), 1, 0.8):
                    fault = f'there is no {kind} "{each}"; did you mean "{nearest}"?'
                    raise ConfigError(f"orchestrator.pools.{name}.{kind}s: {fault}")


def configured_apps(config: Config) -> dict[str, AppKeys]:
    """The settings of the apps at the root, by name."""
    apps: dict[str, AppKeys] = {}
    for place, app in config.core.root_apps().items():
        if apps.setdefault(app_name(place, app), app) is not app:
            raise ConfigError(f"{place}: [sidecar] has this name too; set sidecar.name")
    return apps


def app_id(name: str, app: AppKeys) -> str:
    """What its challenges name in a runner's place. No runner's id can have a "~"."""
    return (app.id or SIDECAR_ID) if isinstance(app, SidecarSettings) else f"~{name}"


def known_apps(config: Config) -> tuple[set[str], bool]:
    """The names of the apps in the configuration, and whether heartbeats may bring others."""
    names = {*configured_apps(config), *(each.spec.app for each in static_runners(config.core))}
    return names, _takes_heartbeats(config.core)


def require_known_apps(config: Config, named: Iterable[tuple[str, Iterable[str]]]) -> None:
    """`named` has settings' places, and the apps that each names. Heartbeats may bring any app."""
    core = config.core
    if not core.apps or _takes_heartbeats(core):
        return
    known, _ = known_apps(config)
    for place, names in named:
        for name in names:
            if name not in known:
                raise ConfigError(f'{place}: there is no app "{name}"{suggestion(name, known)}')


def _takes_heartbeats(core: CoreSettings) -> bool:
    return core.orchestrator is not None and core.orchestrator.bootstrap_secret is not None


def _refuse_overlaps(core: CoreSettings, with_models: set[str]) -> None:
    """Apps that have models may share a host, since the model tells them apart."""
    owners: dict[tuple[str, str], str] = {}
    for place, app in core.root_apps().items():
        for host, path in product(app.hosts or ("",), app.paths or ("",)):
            if not path and app_name(place, app) in with_models:
                continue
            if (other := owners.setdefault((host, path), place)) != place:
                where = place + (".paths" if app.paths else ".hosts" if host else "")
                what = f'"{host}{path}"' if host or path else "every request"
                raise ConfigError(
                    f"{where}: [{other}] gets {what} too; give each its paths or hosts"
                )
