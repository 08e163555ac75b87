"""Finds plugins, checks them, and orders their hook implementations."""

import inspect
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from ce_gateway import hookspecs
from ce_gateway.errors import ConfigError
from ce_gateway.plugins.dispatch import Found
from ce_gateway.plugins.faults import FILE_MODULES, describe
from ce_gateway.runtime.ids import random_id
from ce_gateway.settings import suggestion

GROUP = "ce_gateway"
DISTRIBUTION = "ce-gateway"
#: The core's listeners are plugins too. They start first, since the others add to them.
CORE = "ce_gateway."


class Plugins:
    def __init__(
        self,
        paths: Iterable[Path] = (),
        disable: Iterable[str] = (),
        objects: Iterable[object] = (),
        earlier: "Plugins | None" = None,
    ) -> None:
        """A file that is as it was when `earlier` loaded it keeps its module, and so its state."""
        #: Each file's source and module, by the plugin's name.
        self.files: dict[str, tuple[bytes, ModuleType]] = {}
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hookspecs)
        self.origins: dict[str, str] = {}
        files = list(dict.fromkeys(file.resolve() for path in paths for file in files_at(path)))
        points = earlier.points if earlier else _installed()
        self.points: list[tuple[EntryPoint, bool]] = points
        known = [file.stem for file in files] + [point.name for point, _ in points]
        disabled = set(disable)
        for name in disabled.difference(known):
            raise ConfigError(
                f'plugins.disable: no plugin is named "{name}"{suggestion(name, known)}'
            )
        for plugin in objects:
            self._add(getattr(plugin, "__name__", type(plugin).__name__), plugin, "object")
        for file in files:
            if file.stem not in disabled:
                self.files[file.stem] = _import(
                    file, earlier.files.get(file.stem) if earlier else None
                )
                self._add(file.stem, self.files[file.stem][1], str(file))
        for point, is_ours in points:
            # A new built-in plugin must not take the name of a file that an operator has.
            taken = is_ours and point.name in (*self.origins, *(f.stem for f in files))
            if (name := point.module if taken else point.name) not in disabled:
                try:
                    self._add(name, point.load(), point.value)
                except (ImportError, AttributeError, SyntaxError) as error:
                    raise ConfigError(
                        f'plugin "{point.name}" cannot be loaded: {error}; '
                        "reinstall it or add it to plugins.disable"
                    ) from error
        #: Whether any plugin is not built in.
        self.has_others = len(self.origins) > sum(
            is_ours and point.value in self.origins.values() for point, is_ours in points
        )
        self._declare_hooks()
        for name, plugin in self._manager.list_name_plugin():
            self._check(name, plugin)

    @property
    def specs(self) -> dict[str, tuple[str, ...]]:
        """Each hook's argument names."""
        callers = vars(self._manager.hook).items()
        return {name: caller.spec.argnames for name, caller in callers if caller.spec}

    def found_in(self, owner: str, plugin: object | None = None, only: str = "") -> list[Found]:
        """A loaded plugin's implementations, or those of a further object, under its name."""
        if plugin is None:
            return self._found(owner, self._manager.get_plugin(owner), only)
        name = f"{owner}#"
        try:
            self._register(name, owner, plugin)
            self._check(owner, plugin)
            return self._found(owner, plugin)
        finally:
            self._manager.unregister(name=name)

    def answers(self, name: str, hook: str) -> list[Any]:
        """Like `call`, for one plugin."""
        return [each.function() for each in self.found_in(name, only=hook)]

    def implements(self, hook: str) -> bool:
        """Whether a plugin has this hook, apart from those that are added in `startup`."""
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def call(self, hook: str, *values: object) -> list[Any]:
        """Call one of the hooks that run before the event loop."""
        results = []
        every = (each for name in self.origins for each in self.found_in(name, only=hook))
        for found in sorted(every, key=lambda each: each.rank):
            where = f'plugin "{found.plugin}"'
            try:
                results.append(result := found.function(*values))
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(f"{where} failed in {hook}: {describe(error)}") from error
            if inspect.iscoroutine(result):
                result.close()
                raise ConfigError(f'{where}: {hook} must be "def", not "async def"')
        return [result for result in results if result is not None]

    def _found(self, owner: str, plugin: object, only: str = "") -> list[Found]:
        is_core = self.origins[owner].startswith(CORE)
        callers = vars(self._manager.hook)
        return [
            Found(
                owner,
                caller.name,
                _taking_all(each.function, each.argnames, caller.spec.argnames),
                (not is_core, each.trylast - each.tryfirst),
                inspect.iscoroutinefunction(each.function),
            )
            for caller in ([callers[only]] if only in callers else callers.values())
            for each in caller.get_hookimpls()
            if each.plugin is plugin and caller.spec and only in ("", caller.name)
        ]

    def _add(self, name: str, plugin: object, origin: str) -> None:
        if name in self.origins:
            raise ConfigError(
                f'two plugins are named "{name}": {self.origins[name]} and {origin}; rename one'
            )
        self.origins[name] = origin
        self._register(name, name, plugin)

    def _register(self, name: str, owner: str, plugin: object) -> None:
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

    def _check(self, owner: str, plugin: object) -> None:
        known = self.specs
        spellings = {hook.replace("_", ""): hook for hook in known}
        marked = False
        for attribute, member in inspect.getmembers_static(plugin, inspect.isroutine):
            function = getattr(member, "__func__", member)
            where = f'plugin "{owner}"{_place_of(function)}'
            options = self._manager.parse_hookimpl_opts(plugin, attribute)
            if options is None:
                own = not isinstance(plugin, ModuleType) or function.__module__ == plugin.__name__
                # Without its underscores, request_headers is caught too.
                nearest = spellings.get(attribute[0] + attribute[1:].replace("_", ""))
                if own and nearest and not hasattr(function, f"{GROUP}_spec"):
                    raise ConfigError(
                        f"{where}: {attribute} is never called; "
                        f"put @hookimpl on a function named {nearest}"
                    )
                continue
            marked = True
            hook = options.get("specname") or attribute
            if hook not in known and not options.get("optionalhook"):
                raise ConfigError(f'{where}: there is no hook "{hook}"{suggestion(hook, known)}')
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise ConfigError(f"{where}: {hook} is a wrapper; write it without yield")
        if not marked:
            raise ConfigError(
                f'plugin "{owner}" has no hooks; put @hookimpl on at least one function'
            )


def _place_of(function: object) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


def _installed() -> list[tuple[EntryPoint, bool]]:
    """Each with whether it is built in. Other packages' come before ours."""
    points = [
        (each, each.module.startswith(GROUP) and getattr(each.dist, "name", "") == DISTRIBUTION)
        for each in entry_points(group=GROUP)
    ]
    return sorted(points, key=lambda pair: (pair[1], pair[0].name))


def _taking_all(
    function: Callable[..., Any], wanted: tuple[str, ...], offered: tuple[str, ...]
) -> Callable[..., Any]:
    if wanted == offered:
        return function
    places = [offered.index(name) for name in wanted]
    return lambda *values: function(*map(values.__getitem__, places))


def _invalid(owner: str, error: Exception) -> ConfigError:
    return ConfigError(f'plugin "{owner}" does not fit its hook: {" ".join(str(error).split())}')


def files_at(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() == ".py" and not file.name.startswith(("_", "."))
        )
    if not path.is_file():
        raise ConfigError(f"plugin {path} does not exist; name a .py file or a folder of them")
    return [path]


def _import(file: Path, known: tuple[bytes, ModuleType] | None) -> tuple[bytes, ModuleType]:
    # A private name, so that a plugin called redis.py does not shadow the library.
    module = ModuleType(f"{FILE_MODULES}{file.stem}_{random_id(6)}")
    module.__file__ = str(file)
    try:
        source = file.read_bytes()
        if known and known[0] == source and known[1].__file__ == str(file):
            return known
        sys.modules[module.__name__] = module
        # Cached bytecode would miss an edit that keeps the size, within the same second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules.pop(module.__name__, None)
        raise ConfigError(f"plugin {file} cannot be loaded: {describe(error)}") from error
    return source, module
