"""Which runner gets a call."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Count

#: How many conversations remember their runner, for each app or model.
MAX_CONVERSATIONS = 50_000
#: A conversation leaves its runner once that has so many calls, or half its slots, more in use.
MUCH_BUSIER = 8
_FULL = Count("")


class Candidates:
    """The runners of an app or a model, kept in the order of their load.

    A choice takes the same time among a thousand as among two.
    """

    def __init__(self) -> None:
        self.runners: tuple[Runner, ...] = ()
        self.apps = frozenset[str]()
        #: Whether any of them takes only some methods or paths.
        self.has_restrictions = False
        #: Its one runner, if it has just one and that has none.
        self.sole: Runner | None = None
        #: Those with a free slot, by the share that is in use, and then by whose turn it is.
        self._levels: dict[float, OrderedDict[Runner, None]] = {}
        self._shares: dict[Runner, float] = {}
        #: All of them, by when their load last changed.
        self._turns: dict[Runner, int] = {}
        self._turn = 0
        #: Those that were found hindered, or in a full pool. `review` brings them back.
        self._aside: set[Runner] = set()
        self._watchers: dict[Runner, tuple[Count, Callable[[], None]]] = {}
        self._homes = OrderedDict[Hashable, Runner]()

    def replace(self, runners: Iterable[Runner]) -> None:
        self.stop_watching()
        self.runners = tuple(runners)
        self.apps = frozenset(runner.app for runner in self.runners)
        self.has_restrictions = any(runner.has_restrictions for runner in self.runners)
        is_alone = len(self.runners) == 1
        self.sole = self.runners[0] if is_alone and not self.has_restrictions else None
        for runner in () if is_alone else self.runners:
            count = runner.counts[0]
            watcher = partial(self._place, runner, count)
            self._watchers[runner] = count, watcher
            count.watchers.append(watcher)
            watcher()

    def stop_watching(self) -> None:
        """Calls that still refer to it then look at each runner."""
        for count, watcher in self._watchers.values():
            count.watchers.remove(watcher)
        self._watchers = {}
        self._levels = {}
        self._shares = {}
        self._turns = {}
        self._aside.clear()

    def up(self) -> frozenset[Runner]:
        return frozenset(runner for runner in self.runners if not runner.hindrance)

    def review(self) -> bool:
        """Says whether any runner has come back."""
        back = [runner for runner in self._aside if runner.is_available]
        for runner in back:
            self._aside.remove(runner)
            self._place(runner, runner.counts[0])
        return bool(back)

    def pick(self, affinity: Hashable = None) -> Runner | None:
        """None if all are full or down."""
        if not self._watchers:
            for runner in self.runners:
                if runner.is_available:
                    return runner
            return None
        while self._levels or (self._aside and self.review()):
            runner = next(iter(self._levels[min(self._levels)]))
            if runner.is_available:
                return runner if affinity is None else self._home_or(runner, affinity)
            self._place(runner, _FULL)
            self._aside.add(runner)
        return None

    def ranked(self, runners: Iterable[Runner], affinity: Hashable) -> list[Runner]:
        """Those of `runners` that are up, the best first."""
        ranked = sorted((each for each in runners if not each.hindrance), key=self._load)
        if ranked and (home := self._home_or(ranked[0], affinity)) in ranked:
            ranked.remove(home)
            ranked.insert(0, home)
        return ranked

    def remember(self, affinity: Hashable, runner: Runner) -> None:
        self._homes[affinity] = runner
        self._homes.move_to_end(affinity)
        if len(self._homes) > MAX_CONVERSATIONS:
            self._homes.popitem(last=False)

    def _home_or(self, least_busy: Runner, affinity: Hashable) -> Runner:
        home = self._homes.get(affinity)
        if home is None or home is least_busy or home not in self._watchers:
            return least_busy
        ours = home.counts[0]
        least = least_busy.counts[0]
        excess = ours.used - least.used / least.limit * ours.limit
        is_near = excess <= MUCH_BUSIER and 2 * excess <= ours.limit
        return home if is_near and home.is_available else least_busy

    def _place(self, runner: Runner, count: Count) -> None:
        levels = self._levels
        if (share := self._shares.pop(runner, None)) is not None:
            del levels[share][runner]
            if not levels[share]:
                del levels[share]
        self._turns[runner] = self._turn = self._turn + 1
        if count.used < count.limit:
            self._shares[runner] = share = count.used / count.limit
            if share not in levels:
                levels[share] = OrderedDict()
            levels[share][runner] = None

    def _load(self, runner: Runner) -> tuple[float, int]:
        count = runner.counts[0]
        return count.used / count.limit, self._turns.get(runner, 0)


class Narrowed(NamedTuple):
    """The candidates that one call may use. Calls with equal ones wait in the same line."""

    candidates: Candidates
    #: Those that a plugin, a key or the runners' own limits have left. None is all.
    allowed: frozenset[Runner] | None
    tried: frozenset[Runner]
    #: The candidates that were up when `allowed` was chosen from them.
    chosen_from: frozenset[Runner] | None = None

    @property
    def runners(self) -> list[Runner]:
        runners = (runner for runner in self.candidates.runners if runner not in self.tried)
        return [runner for runner in runners if self.allowed is None or runner in self.allowed]

    def pick(self, affinity: Hashable = None) -> Runner | None:
        available = (runner for runner in self.runners if runner.is_available)
        return next(iter(self.candidates.ranked(available, affinity)), None)


Choice = Candidates | Narrowed


def is_any_up(choice: Choice) -> bool:
    for runner in choice.runners:  # noqa: SIM110
        if not runner.hindrance:
            return True
    return False


def is_outdated(choice: Choice) -> bool:
    """Whether its waiters must choose again: all its runners are down, or a new one is up."""
    if isinstance(choice, Narrowed) and choice.chosen_from is not None:  # noqa: SIM102
        if not choice.candidates.up() <= choice.chosen_from:
            return True
    return not is_any_up(choice)
