"""Applies a new configuration, whole or not at all."""

import asyncio
import logging
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.plugins.dispatch import Hooks
from ce_gateway.plugins.faults import FILE_MODULES, describe
from ce_gateway.plugins.loader import Plugins
from ce_gateway.reloading.differences import differences, with_old
from ce_gateway.reloading.running import RunningPlugins
from ce_gateway.runtime.scope import undo_with_scope
from ce_gateway.settings import Section
from ce_gateway.settings.line_numbers import located

log = logging.getLogger(__name__)

#: Puts into effect what was prepared. It cannot fail, and does not wait.
Commit = Callable[[], object]
#: Gets the new configuration and the hooks that go with it. It may raise `ConfigError`.
Prepare = Callable[[Config, Hooks], Commit | Awaitable[Commit]]

T = TypeVar("T")
MAX_FORMER_SECTIONS = 32
STEP_SECONDS = 30
_ALWAYS_APPLIED = ("plugins.paths", "plugins.disable", "shutdown_timeout")


class Changed(list[str]):
    """What a `Commit` may return, to name changes that the settings do not show."""


class Outcome(NamedTuple):
    time: float
    changed: list[str]
    needs_restart: list[str]
    error: str = ""


class Reloader:
    def __init__(self, running: RunningPlugins) -> None:
        self._running = running
        self._preparers: list[tuple[Collection[str], Prepare]] = []
        self._turn = asyncio.Lock()
        self.last: Outcome | None = None

    def add(self, settings: Collection[str], prepare: Prepare) -> None:
        self._preparers.append(part := (settings, prepare))
        undo_with_scope(lambda: self._preparers.remove(part))

    async def reload(self) -> Outcome:
        """A fault is in the result, and then nothing has changed."""
        async with self._turn:
            old, modules = self._running.config, _file_modules()
            try:
                reading = asyncio.to_thread(old.read_again)
                outcome = await self._apply(old, await _in_time(reading, "a file is still loading"))
            except Exception as error:
                is_clear = isinstance(error, ConfigError | Refusal)
                fault = located(str(error) if is_clear else describe(error), old.loaded_from.file)
                outcome = Outcome(time.time(), [], [], fault)
                log.error("nothing was reloaded, and the old settings stay: %s", fault)
            else:
                log.info("reloaded; changed: %s", ", ".join(outcome.changed) or "no setting")
                if outcome.needs_restart:
                    log.warning("these need a restart: %s", ", ".join(outcome.needs_restart))
            ours = _modules_of(old.plugins) | (_file_modules() - modules)
            for name in ours - _modules_of(self._running.config.plugins):
                sys.modules.pop(name, None)
            self.last = outcome
            return outcome

    async def _apply(self, old: Config, new: Config) -> Outcome:
        running = self._running
        differing = list(differences(old.core, new.core))
        renewed = _renewed(old.plugins, new.plugins, differing)
        for name in renewed:
            if name in running.scopes and running.scopes[name].listens:
                raise ConfigError(f'plugin "{name}" has a listener, so a change needs a restart')
        sections = {
            section
            for name in renewed
            for each in (old, new)
            for section in _sections_of(each.plugins, name)
        }
        applied = set(_ALWAYS_APPLIED).union(*(settings for settings, _ in self._preparers))
        kept = [
            name for name in differing if name not in applied and name.split(".")[0] not in sections
        ]
        replaced = (value for name, value in old.core if name in sections)
        former = [
            *(each for each in replaced if type(each).__module__ not in _modules_of(new.plugins)),
            *old.former,
        ]
        former = [each for each in former if _is_of_a_file(each)][:MAX_FORMER_SECTIONS]
        new = replace(new, core=with_old(new.core, old.core, kept), former=tuple(former))
        if kept:
            new.plugins.call("check_settings", new)

        leaving = [each for each in running.dispatcher.implementations if each.plugin in renewed]
        with running.dispatcher.held(), ExitStack() as undo:
            undo.callback(setattr, running.dispatcher, "order", running.dispatcher.order)
            running.dispatcher.order = list(new.plugins.origins)
            staying = list(self._preparers)
            started = [
                await _in_time(
                    running.start_anew(name, new, undo), f'plugin "{name}" is still in startup'
                )
                for name in new.plugins.origins
                if name in renewed
            ]
            hooks = running.dispatcher.without(leaving)
            commits = []
            had_rail = any(each.hook == "accept_payment" for each in leaving)
            if had_rail and not hooks.accept_payment.implementations:
                text = "removing the last payment rail makes priced runners free"
                raise ConfigError(f"{text}, so it needs a restart")
            for _, prepare in staying:
                prepared = prepare(new, hooks)
                commits.append(await prepared if isinstance(prepared, Awaitable) else prepared)
            undo.pop_all()
            running.config = new
            results = [commit() for commit in commits]
            for name in renewed & running.scopes.keys():
                running.retire(name, [weakref.ref(each) for each in leaving if each.plugin == name])
            for scope in started:
                running.adopt(scope)
        changed = [name for name in differing if name not in kept]
        files = old.plugins.files.keys() | new.plugins.files.keys()
        changed += [f"plugin {name}" for name in sorted(renewed & files)]
        changed += [name for each in results if isinstance(each, Changed) for name in each]
        return Outcome(time.time(), changed, kept)


async def _in_time(step: Awaitable[T], fault: str) -> T:
    """A step that never ends would hold up every later reload."""
    try:
        async with asyncio.timeout(STEP_SECONDS):
            return await step
    except TimeoutError:
        raise ConfigError(f"{fault} after {STEP_SECONDS} s") from None


def _renewed(old: Plugins, new: Plugins, differing: list[str]) -> set[str]:
    """The plugins that are started, stopped, or both."""
    installed = [each.origins.keys() - each.files.keys() for each in (old, new)]
    for name in installed[0] ^ installed[1]:
        raise ConfigError(f'plugins.disable: turning "{name}" on or off needs a restart')
    if old.specs != new.specs:
        raise ConfigError("a plugin declares other hooks than before, which needs a restart")
    sections = {setting.split(".")[0] for setting in differing}
    names = set[str]()
    for name in old.origins.keys() | new.origins.keys():
        having = [each for each in (old, new) if name in each.origins]
        is_edited = old.files.get(name) != new.files.get(name)
        if not is_edited and sections.isdisjoint(_sections_of(new, name)):
            continue
        opinions = having[0].answers(name, "restarts_on_reload")
        has_store = any(f.hook == "open_store" for each in having for f in each.found_in(name))
        if (opinions[0] if opinions else name in having[0].files) and not has_store:
            names.add(name)
        elif is_edited:
            raise ConfigError(f'plugin "{name}" has changed, and that needs a restart')
    return names


def _sections_of(plugins: Plugins, name: str) -> list[str]:
    declared = plugins.answers(name, "declare_settings") if name in plugins.origins else ()
    return [section for sections in declared for section in sections or ()]


def _is_of_a_file(section: object) -> bool:
    return isinstance(section, Section) and type(section).__module__.startswith(FILE_MODULES)


def _modules_of(plugins: Plugins) -> set[str]:
    return {module.__name__ for _, module in plugins.files.values()}


def _file_modules() -> set[str]:
    return {name for name in list(sys.modules) if name.startswith(FILE_MODULES)}
