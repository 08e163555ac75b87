"""The calls that wait for a slot, and which of them gets the next."""

import asyncio
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Hashable
from operator import attrgetter, itemgetter
from time import monotonic

import msgspec

from ce_gateway.apps.app import App
from ce_gateway.apps.choice import Choice, is_outdated
from ce_gateway.apps.rivals import Head, Rivals
from ce_gateway.apps.runner import Runner
from ce_gateway.apps.slots import Slot, Slots
from ce_gateway.errors import Refusal

#: How long a free slot is left for another replica's call, which may be unable to use it.
YIELD_SECONDS = 0.1
#: Its priority, negated; the slots that its caller holds; when it came. The lowest goes first.
Rank = tuple[int, int, int]
Level = tuple[int, int]
Grant = asyncio.Future[tuple[Runner, Slot] | None]
_TIMED_OUT = "queue_timeout", "no runner became free in time"
_order = attrgetter("order")


class Waiter(msgspec.Struct, eq=False):
    """One call's place. It keeps its `order` if it must wait again."""

    app: App
    caller: str
    affinity: Hashable
    #: Its priority, negated, the Unix nanosecond at which its request came, and that one's serial.
    order: tuple[int, int, int]
    #: Once it has been let in, a full queue does not turn it away.
    is_admitted: bool
    granted: Grant | None = None


class Line:
    """The waiters that can use the same runners."""

    def __init__(self, choice: Choice, held: dict[str, int]) -> None:
        self.choice = choice
        self.by_caller: dict[str, list[Waiter]] = {}
        #: Until when its next slot is left for another replica.
        self.yields_until = 0.0
        self._held = held
        #: Each caller's first waiter, by priority and slots held, and then by age. Most come at the
        #: end of their level and leave from its front, which takes no search.
        self._levels: dict[Level, deque[Waiter]] = {}
        self._in_order: list[Level] = []
        self._places: dict[str, tuple[Level, Waiter]] = {}

    def add(self, waiter: Waiter) -> None:
        insort(own := self.by_caller.setdefault(waiter.caller, []), waiter, key=_order)
        if own[0] is waiter:
            self.rank_anew(waiter.caller)

    def remove(self, waiter: Waiter) -> None:
        own = self.by_caller[waiter.caller]
        del own[place := bisect_left(own, waiter.order, key=_order)]
        if not own:
            del self.by_caller[waiter.caller]
        if not place:
            self.rank_anew(waiter.caller)

    def rank_anew(self, caller: str) -> None:
        if (place := self._places.pop(caller, None)) is not None:
            level, first = place
            peers = self._levels[level]
            del peers[0 if peers[0] is first else bisect_left(peers, first.order, key=_order)]
            if not peers:
                del self._levels[level], self._in_order[bisect_left(self._in_order, level)]
        if own := self.by_caller.get(caller):
            first = own[0]
            level = (own[0].order[0], self._held.get(caller, 0))
            self._places[caller] = level, first
            if level not in self._levels:
                self._levels[level] = deque([first])
                insort(self._in_order, level)
            elif (peers := self._levels[level])[-1].order < first.order:
                peers.append(first)
            else:
                insort(peers, first, key=_order)

    def head(self) -> tuple[Rank, Waiter]:
        first = self._levels[level := self._in_order[0]][0]
        return (*level, first.order[1]), first


class Queue:
    """A freed slot goes by priority, then to the caller that holds the fewest, then by age."""

    def __init__(self, slots: Slots, rivals: Rivals) -> None:
        self.lines: dict[Choice, Line] = {}
        self._slots = slots
        self.rivals = rivals
        self._of_caller = Counter[tuple[App, str]]()
        #: The choices of calls that were refused for want of a slot, until they are taken away.
        self.turned_away: set[Choice] = set()
        rivals.heads, rivals.on_change = self._heads, self._rivals_changed

    def has_claim_on(self, choice: Choice, app: App) -> bool:
        """Whether a call that has just come must let the queue decide. Older calls go first."""
        self.serve()
        is_yielding = any(line.yields_until for line in self.lines.values())
        return is_yielding or choice in self.lines or app.name in self.rivals.waiting

    async def wait(
        self, waiter: Waiter, choice: Choice, seconds: float
    ) -> tuple[Runner, Slot] | None:
        """None if it must choose its runners again. Raises a 429 if it may wait no longer."""
        loop = asyncio.get_running_loop()
        granted: Grant = loop.create_future()
        waiter.granted = granted
        line = self._enter(waiter, choice)
        timer = None
        try:
            self.serve()
            if not granted.done():
                if why := self._refusal(waiter, seconds):
                    self.turned_away.add(choice)
                    raise _busy(*why)
                waiter.is_admitted = True
                timer = loop.call_later(seconds, self._time_out, line, waiter)
            return await granted
        except BaseException:
            if waiter.granted is not None:
                self._leave(line, waiter)
            elif not granted.cancelled() and not granted.exception() and (won := granted.result()):
                won[1].release()  # Its client has left just as its turn came.
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def serve(self) -> None:
        """Hand out every slot that a waiter can use."""
        while ready := self._ready_lines():
            _, waiter, line = min(ready, key=itemgetter(0))
            line.yields_until = 0.0
            if not (granted := self._leave(line, waiter)).cancelled():
                runner = line.choice.pick(waiter.affinity)
                assert runner is not None
                granted.set_result((runner, self._slots.take(runner.counts, waiter.caller)))

    def review(self) -> None:
        """Runners may have changed."""
        self.serve()
        for line in list(self.lines.values()):
            if is_outdated(line.choice):
                self._dismiss(line, None)

    def refuse_all(self, refusal: Refusal) -> None:
        for line in list(self.lines.values()):
            self._dismiss(line, refusal)

    def held_changed(self, caller: str) -> None:
        for line in self.lines.values():
            if caller in line.by_caller:
                line.rank_anew(caller)

    def _ready_lines(self) -> list[tuple[Rank, Waiter, Line]]:
        ready = []
        for line in self.lines.values():
            if line.choice.pick() is None:
                line.yields_until = 0.0
                continue
            rank, waiter = line.head()
            if not (self._slots.in_store and self._yields(line, rank, waiter)):
                ready.append((rank, waiter, line))
        return ready

    def _yields(self, line: Line, rank: Rank, waiter: Waiter) -> bool:
        if waiter.app.name not in self.rivals.waiting:
            return False
        if not line.yields_until and self.rivals.outrank(waiter.app.name, rank):
            line.yields_until = monotonic() + YIELD_SECONDS
            asyncio.get_running_loop().call_later(YIELD_SECONDS + 0.002, self.serve)
        return monotonic() < line.yields_until

    def _rivals_changed(self) -> None:
        self._slots.queue = self if self.lines or self.rivals.waiting else None
        self.serve()

    def _heads(self) -> list[Head]:
        firsts = (line.head()[1] for line in self.lines.values())
        return [Head(each.app.name, each.caller, *each.order[:2]) for each in firsts]

    def _enter(self, waiter: Waiter, choice: Choice) -> Line:
        if (line := self.lines.get(choice)) is None:
            line = self.lines[choice] = Line(choice, self._slots.held)
        line.add(waiter)
        self._slots.queue = self
        self._count(waiter, 1)
        return line

    def _leave(self, line: Line, waiter: Waiter) -> Grant:
        granted = waiter.granted
        waiter.granted = None
        assert granted is not None
        line.remove(waiter)
        if not line.by_caller:
            del self.lines[line.choice]
            if not (self.lines or self.rivals.waiting):
                self._slots.queue = None
        self._count(waiter, -1)
        return granted

    def _count(self, waiter: Waiter, step: int) -> None:
        waiter.app.waiting += step
        self._of_caller[key := (waiter.app, waiter.caller)] += step
        if not self._of_caller[key]:
            self._of_caller.pop(key)
        if self._slots.in_store:
            self.rivals.publish()

    def _refusal(self, waiter: Waiter, seconds: float) -> tuple[str, str] | None:
        """The reason and the text, if it may not wait."""
        app, limits = waiter.app, waiter.app.settings
        if seconds <= 0:
            return _TIMED_OUT if limits.max_wait else ("queue_full", "every runner is busy")
        if waiter.is_admitted:
            return None
        if self._of_caller[app, waiter.caller] > limits.max_queue_per_payer:
            return "queue_full", f"you have {limits.max_queue_per_payer} calls waiting"
        is_full = app.waiting > limits.max_queue
        return ("queue_full", "every runner is busy, and the queue is full") if is_full else None

    def _time_out(self, line: Line, waiter: Waiter) -> None:
        if waiter.granted is not None and not (granted := self._leave(line, waiter)).cancelled():
            granted.set_exception(_busy(*_TIMED_OUT))

    def _dismiss(self, line: Line, refusal: Refusal | None) -> None:
        for waiter in [each for own in line.by_caller.values() for each in reversed(own)]:
            if not (granted := self._leave(line, waiter)).cancelled():
                if refusal is None:
                    granted.set_result(None)
                else:
                    granted.set_exception(refusal)


def _busy(reason: str, text: str) -> Refusal:
    return Refusal(429, f"{text}; try again", reason=reason, headers={"Retry-After": "1"})
