"""Finds plugins, checks them, and orders their hook implementations."""

import inspect
import sys
import traceback
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from ce_gateway import hookspecs
from ce_gateway.errors import ConfigError
from ce_gateway.metrics import Metrics
from ce_gateway.plugins.dispatch import Hooks, Implementation
from ce_gateway.runtime.ids import random_id
from ce_gateway.settings import suggestion

GROUP = "ce_gateway"
DISTRIBUTION = "ce-gateway"


class Plugins:
    def __init__(
        self,
        paths: Iterable[Path] = (),
        disable: Iterable[str] = (),
        objects: Iterable[object] = (),
    ) -> None:
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hookspecs)
        self.origins: dict[str, str] = {}
        self._owners: dict[str, str] = {}
        files = list(dict.fromkeys(file.resolve() for path in paths for file in _files(path)))
        # Operators' plugins come first, then other packages', then ours.
        points = sorted(
            entry_points(group=GROUP),
            key=lambda point: (getattr(point.dist, "name", "") == DISTRIBUTION, point.name),
        )
        known = [file.stem for file in files] + [point.name for point in points]
        disabled = set(disable)
        for name in disabled.difference(known):
            raise ConfigError(
                f'plugins.disable: no plugin is named "{name}"{suggestion(name, known)}'
            )
        for plugin in objects:
            self._add(getattr(plugin, "__name__", type(plugin).__name__), plugin, "object")
        for file in files:
            if file.stem not in disabled:
                self._add(file.stem, _import(file), str(file))
        for point in points:
            if point.name not in disabled:
                try:
                    self._add(point.name, point.load(), point.value)
                except (ImportError, AttributeError, SyntaxError) as error:
                    raise ConfigError(
                        f'plugin "{point.name}" cannot be loaded: {error}; '
                        "reinstall it or add it to plugins.disable"
                    ) from error
        self._declare_hooks()
        for name, plugin in self._manager.list_name_plugin():
            self._check(name, plugin)

    def extend(self, owner: str, plugin: object) -> None:
        """Register more implementations under a loaded plugin's name and rank."""
        name = f"{owner}#{len(self._owners)}"
        self._register(name, owner, plugin)
        self._check(name, plugin)

    def call(self, hook: str, **arguments: object) -> list[Any]:
        """Call one of the hooks that run before the event loop."""
        results = []
        for owner, found in self._implementations(hook):
            if inspect.iscoroutinefunction(found.function):
                raise ConfigError(f'plugin "{owner}": {hook} must be "def", not "async def"')
            try:
                results.append(found.function(*(arguments[name] for name in found.argnames)))
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(
                    f'plugin "{owner}" failed in {hook}: {describe(error)}'
                ) from error
        return [result for result in results if result is not None]

    def bind(self, hooks: Hooks, metrics: Metrics) -> None:
        for name in self._hook_names():
            hooks.declare(name).implementations = tuple(
                Implementation(owner, name, found.function, found.argnames, metrics)
                for owner, found in self._implementations(name)
            )

    def hooks_of(self, plugin: str) -> list[str]:
        return [
            name
            for name in self._hook_names()
            if any(owner == plugin for owner, _ in self._implementations(name))
        ]

    def _hook_names(self) -> list[str]:
        return [name for name, caller in vars(self._manager.hook).items() if caller.has_spec()]

    def _implementations(self, hook: str) -> list[tuple[str, pluggy.HookImpl]]:
        ranks = list(self.origins)
        found = getattr(self._manager.hook, hook).get_hookimpls()
        return sorted(
            ((self._owners[each.plugin_name], each) for each in found),
            key=lambda pair: (pair[1].trylast - pair[1].tryfirst, ranks.index(pair[0])),
        )

    def _add(self, name: str, plugin: object, origin: str) -> None:
        if name in self.origins:
            raise ConfigError(
                f'two plugins are named "{name}": {self.origins[name]} and {origin}; rename one'
            )
        self.origins[name] = origin
        self._register(name, name, plugin)

    def _register(self, name: str, owner: str, plugin: object) -> None:
        self._owners[name] = owner
        try:
            self._manager.register(plugin, name)
        except pluggy.PluginValidationError as error:
            raise _invalid(owner, error) from error

    def _declare_hooks(self) -> None:
        for specs in self.call("declare_hooks"):
            try:
                self._manager.add_hookspecs(specs)
            except (pluggy.PluginValidationError, ValueError) as error:
                raise ConfigError(f"declare_hooks: {' '.join(str(error).split())}") from error

    def _check(self, name: str, plugin: object) -> None:
        where = f'plugin "{self._owners[name]}"'
        known = self._hook_names()
        spellings = {hook.replace("_", ""): hook for hook in known}
        marked = False
        for attribute, member in inspect.getmembers_static(plugin, inspect.isroutine):
            function = getattr(member, "__func__", member)
            options = self._manager.parse_hookimpl_opts(plugin, attribute)
            if options is None:
                own = not isinstance(plugin, ModuleType) or function.__module__ == plugin.__name__
                # Without its underscores, request_headers is caught too.
                meant = spellings.get(attribute[0] + attribute[1:].replace("_", ""))
                if own and meant and not hasattr(function, f"{GROUP}_spec"):
                    raise ConfigError(
                        f"{where}: {attribute} is never called; "
                        f"put @hookimpl on a function named {meant}"
                    )
                continue
            marked = True
            hook = options.get("specname") or attribute
            if hook not in known and not options.get("optionalhook"):
                raise ConfigError(f'{where}: there is no hook "{hook}"{suggestion(hook, known)}')
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise ConfigError(f"{where}: {hook} is a wrapper; write it without yield")
        if not marked:
            raise ConfigError(f"{where} has no hooks; put @hookimpl on at least one function")


def describe(error: BaseException) -> str:
    """An exception and where it was raised, on one line."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"


def _invalid(owner: str, error: Exception) -> ConfigError:
    return ConfigError(f'plugin "{owner}" does not fit its hook: {" ".join(str(error).split())}')


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() == ".py" and not file.name.startswith(("_", "."))
        )
    if not path.is_file():
        raise ConfigError(f"plugin {path} does not exist; name a .py file or a folder of them")
    return [path]


def _import(file: Path) -> ModuleType:
    # A private name, so that a plugin called redis.py does not shadow the library.
    module = ModuleType(f"ce_gateway_plugin_{file.stem}_{random_id(6)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    try:
        SourceFileLoader(module.__name__, str(file)).exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"plugin {file} cannot be loaded: {describe(error)}") from error
    return module
