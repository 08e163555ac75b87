"""How the fleet is doing: each runner's last hour, and the gauges of runners and apps."""

from collections import Counter, deque
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

from ce_gateway.apps.app import App
from ce_gateway.apps.fleet import Fleet
from ce_gateway.apps.runner import Runner
from ce_gateway.metrics import Metrics
from ce_gateway.money import PARTS_PER_USD

MOST_REASONS = 3


@dataclass(slots=True)
class _Minute:
    number: int
    #: How often the runner was looked at, and the sum of the shares of its slots that were in use.
    looks: int = 0
    busy: float = 0.0
    usd: int = 0


class Activity:
    """`earned` is what this replica has charged for each runner since the last look, in parts."""

    def __init__(self, fleet: Fleet, earned: Counter[str], metrics: Metrics) -> None:
        self._fleet = fleet
        self._earned = earned
        self._minutes = WeakKeyDictionary[Runner, deque[_Minute]]()
        gauge = metrics.gauge
        self._runner_count = gauge("runners", "Known runners.").labels()
        self._session_count = gauge("sessions", "Open sessions.").labels()
        self._waiting = gauge("app_queue_length", "Calls that wait for a slot.", ("app",))
        self._up = gauge("app_runners_up", "Runners that take work.", ("app",))
        metrics.on_scrape(self._refresh_gauges)

    async def look(self) -> None:
        """Call it each second."""
        self._book_earnings()
        for runner in self._fleet.runners.values():
            minute = self._this_minute(runner)
            minute.looks += 1
            minute.busy += min(runner.used / runner.spec.capacity, 1)

    def last_hour(self, runner: Runner) -> tuple[float, int]:
        """The share of its slots that was in use, and what it has earned, in parts."""
        self._book_earnings()
        now = self._this_minute(runner).number
        minutes = [each for each in self._minutes[runner] if each.number > now - 60]
        busy = sum(each.busy for each in minutes) / (sum(each.looks for each in minutes) or 1)
        return busy, sum(each.usd for each in minutes)

    def apps_down(self) -> dict[str, str]:
        """Each app that has no runner up, with the reasons."""
        by_app = {
            name: list(app.candidates.runners) for name, app in self._fleet.apps.by_name.items()
        }
        at_root = set(by_app)
        for runner in self._fleet.runners.values():
            if runner.app not in at_root and not runner.retired:
                by_app.setdefault(runner.app, []).append(runner)
        return {
            name: "; ".join(f"{each.id}: {each.reason}" for each in runners[:MOST_REASONS])
            or "no runner has registered"
            for name, runners in by_app.items()
            if all(runner.hindrance for runner in runners)
        }

    def is_up(self, offer_id: str) -> bool:
        """An app counts only with all of its runners, since any one may be a model's last."""
        offer = self._fleet.offers.get(offer_id)
        runners = offer.candidates.runners if isinstance(offer, App) else [offer]
        states = {each.hindrance if isinstance(each, Runner) else "gone" for each in runners}
        return "" in states and states <= {"", "draining"}

    def fault(self) -> str | None:
        """Only a gateway with nothing to sell is unready. Heartbeats must still reach one."""
        fleet = self._fleet
        if not fleet.apps.by_name or fleet.settings.bootstrap_secret is not None:
            return None
        is_all_down = all(runner.hindrance for runner in fleet.runners.values())
        return "no app has a runner up" if is_all_down else None

    def _this_minute(self, runner: Runner) -> _Minute:
        if (minutes := self._minutes.get(runner)) is None:
            minutes = self._minutes[runner] = deque(maxlen=60)
        number = int(monotonic() // 60)
        if not minutes or minutes[-1].number != number:
            minutes.append(_Minute(number))
        return minutes[-1]

    def _book_earnings(self) -> None:
        while self._earned:
            runner_id, usd = self._earned.popitem()
            if (runner := self._fleet.runners.get(runner_id)) is not None:
                self._this_minute(runner).usd += usd
                runner.stats["runner_revenue_usd_total",].value += usd / PARTS_PER_USD

    def _refresh_gauges(self) -> None:
        fleet = self._fleet
        self._book_earnings()
        self._runner_count.value = len(fleet.runners)
        self._session_count.value = fleet.slots.total.used
        for runner in fleet.runners.values():
            runner.stats.publish(runner.hindrance, runner.spec.capacity, runner.free, runner.used)
        self._waiting.clear()
        self._up.clear()
        for name, app in fleet.apps.by_name.items():
            self._waiting.labels(name).value = app.waiting
            self._up.labels(name).value = sum(not each.hindrance for each in app.candidates.runners)
