"""For a plugin's subcommands."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click
import uvloop

from ce_gateway.config import Config, load_config
from ce_gateway.errors import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.plugins.loader import Plugins
from ce_gateway.runtime import logs
from ce_gateway.settings import sources
from ce_gateway.store import Store, StoreUnavailable
from ce_gateway.store.local import LocalStore

__all__ = [
    "Flag",
    "config_flags",
    "config_option",
    "read_config",
    "read_store",
    "run_async",
    "serve",
]

log = logging.getLogger(__name__)

T = TypeVar("T")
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
    Flag("--unit", "sidecar.unit", "hour|fixed", "[default: hour]"),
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


_file_option = partial(
    click.option,
    "--config",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The TOML configuration.",
    callback=_remember("file"),
)
#: `--config` alone, as the argument `file`.
config_option = _file_option()


def config_flags(command: C) -> C:
    """Give a command the flags that `run` has. `read_config` applies them."""

    def option(name: str, key: str, **more: Any) -> Callable[[C], C]:
        return click.option(name, expose_value=False, callback=_remember(key), **more)

    path = click.Path(path_type=Path)
    options = [
        _file_option(expose_value=False),
        option("--plugin", "plugins", type=path, metavar="FILE", multiple=True, help=_PLUGIN_HELP),
        option("--set", "set", metavar="SECTION.KEY=VALUE", multiple=True, help=_SET_HELP),
        *(option(f.name, f.setting, metavar=f.metavar, help=f.help) for f in _flags()),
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
    return load_config(file, overrides, plugins, onlooker=not to_run)


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise click.UsageError(f'--set "{text}": write SECTION.KEY=VALUE, such as log.level=debug')
    return key.strip(), value.strip()


def run_async(work: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(work)


async def read_store(config: Config, *spaces: str) -> dict[str, bytes]:
    """These spaces' entries by name, while a gateway may be running. Raises `ConfigError`."""
    # Never started, so it takes no lock and listens nowhere.
    gateway = Gateway(config)
    store: Store | None = None
    try:
        store = await gateway.hooks.open_store.first(gateway=gateway)
        store = store or LocalStore.read_only(config.core.data_dir)
        return {
            name: value for space in spaces for name, value in (await store.scan(space)).items()
        }
    except StoreUnavailable:
        raise ConfigError((store and store.fault) or "the shared store is unavailable") from None
    finally:
        if store is not None:
            await store.close()


def serve(config: Config, ready: Callable[[Gateway], None] | None = None) -> None:
    """Run a gateway until SIGTERM or SIGINT. A second signal cuts the drain short."""
    logs.configure(config.core.log.level, config.core.log.format == "json")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    run_async(_serve(config, ready))


async def _serve(config: Config, ready: Callable[[Gateway], None] | None) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async def until_stopped(gateway: Gateway) -> None:
        while await signals.get() == signal.SIGHUP:
            await gateway.reload()

    async with Gateway(config) as gateway:
        for role, url in gateway.urls.items():
            log.info("%s is listening on %s", role, url)
        log.info("the gateway is ready")
        if ready is not None:
            ready(gateway)
        # What start-up made is there for good, so full collections need not walk it.
        gc.freeze()
        # Requests leave few cycles, and each young collection walks all that are in flight.
        gc.set_threshold(5000)
        await until_stopped(gateway)
        log.info("draining for up to %g s", config.core.shutdown_timeout)
        waits = [asyncio.create_task(each) for each in (gateway.drain(), until_stopped(gateway))]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
