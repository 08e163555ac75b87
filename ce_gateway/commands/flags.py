"""The flags that name a configuration."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from ce_gateway.config import Config, load_config
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.loader import Plugins
from ce_gateway.settings import sources
from ce_gateway.settings.line_numbers import located

C = TypeVar("C", bound=Callable[..., Any])

_PLUGIN_HELP = "A plugin file or folder. May be repeated."
_SET_HELP = "Any setting; a list or a table as JSON. May be repeated."


class Flag(NamedTuple):
    """A flag that is short for `--set SETTING=VALUE`."""

    name: str
    setting: str
    metavar: str
    help: str


_CORE_FLAGS = (
    Flag("--app", "sidecar.app", "URL", "Run as a sidecar in front of this app."),
    Flag("--listen", "orchestrator.listen", "ADDR", "HOST:PORT.  [default: 127.0.0.1:8935]"),
    Flag("--capacity", "sidecar.capacity", "COUNT", "Calls at once.  [default: 10000]"),
    Flag("--price", "sidecar.price", "USD", "The price of one --unit."),
    Flag("--unit", "sidecar.unit", "hour|fixed", "Whether --price is for an hour or a call."),
)
_GIVEN = "ce_gateway.flags"


@cache
def _flags() -> tuple[Flag, ...]:
    try:
        return (*_CORE_FLAGS, *(flag for each in Plugins().call("declare_flags") for flag in each))
    except ConfigError:
        return _CORE_FLAGS  # Loading the configuration reports it, unless that disables it.


def _remember(name: str) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def remember(context: click.Context, option: click.Parameter, value: Any) -> Any:
        if value not in (None, ()):
            # A group's flags and its subcommand's share `meta`.
            context.meta.setdefault(_GIVEN, {})[name] = value
        return value

    return remember


def config_flags(command: C, lists_all: bool = False) -> C:
    """Give a command the flags that `run` has. `read_config` applies them.

    Its help leaves out the short forms of `--set`, where `--app` would pass for a filter.
    """

    def option(name: str, key: str, **more: Any) -> Callable[[C], C]:
        return click.option(name, expose_value=False, callback=_remember(key), **more)

    path, file = click.Path(path_type=Path), click.Path(dir_okay=False, path_type=Path)
    options = [
        option("--config", "file", type=file, metavar="FILE", help="The TOML configuration."),
        option("--plugin", "plugins", type=path, metavar="FILE", multiple=True, help=_PLUGIN_HELP),
        option("--set", "set", metavar="SECTION.KEY=VALUE", multiple=True, help=_SET_HELP),
        *(
            option(f.name, f.setting, metavar=f.metavar, help=f.help, hidden=not lists_all)
            for f in _flags()
        ),
    ]
    for add in reversed(options):
        command = add(command)
    return command


def read_config(*sections: str, to_run: bool = False) -> Config:
    """The configuration that a command's `config_flags` name, with `sections` present."""
    given = dict(click.get_current_context().meta.get(_GIVEN, {}))
    file, plugins = given.pop("file", None), given.pop("plugins", ())
    pairs = [*map(_setting, given.pop("set", ())), *given.items()]
    layers = (sources.nested(key.split("."), sources.typed(text)) for key, text in pairs)
    overrides = sources.merged({name: {} for name in sections}, *layers)
    if file is None and "app" not in (sidecar := overrides.get("sidecar", {"app": ""})):
        raise click.UsageError(f"--{next(iter(sidecar))} needs --app URL")
    try:
        return load_config(file, overrides, plugins, onlooker=not to_run)
    except ConfigError as error:
        raise ConfigError(located(str(error), file, dict(pairs) if file else ())) from None


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise click.UsageError(f'--set "{text}": write SECTION.KEY=VALUE, such as log.level=debug')
    sources.refuse_quotes(f"--set {key}", value)
    return key.strip(), value.strip()
