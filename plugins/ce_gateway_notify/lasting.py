"""Tells a trouble that lasts from a blip, and a mended one from one that flaps."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ce_gateway_notify.troubles import Trouble

MOST_TRACKED = 5000
#: A trouble that is back within this long is flapping. No wait for calm is longer.
MEMORY_SECONDS = 3600


@dataclass
class _Track:
    trouble: Trouble
    seen_at: float
    #: How long it must be absent to count as mended.
    calm: float
    #: How long it has been seen, with the gaps that were shorter than `calm` left out.
    broken_for: float = 0
    is_present: bool = False


class Debouncer:
    """The troubles that have lasted for `delay`, and have not been absent for long enough since."""

    def __init__(self, delay: float, told: Iterable[Trouble], now: float) -> None:
        self._delay = delay
        # What was told before a restart is not mended until this process has seen that it is.
        self._tracks = {each.name: _Track(each, now, delay, delay) for each in told}
        #: When each was last mended, and the calm that it needed then.
        self._mended: dict[str, tuple[float, float]] = {}

    def update(
        self, seen: Mapping[str, Trouble], silent: Collection[str], now: float
    ) -> dict[str, Trouble]:
        for name, track in list(self._tracks.items()):
            if name not in seen:
                self._note_absence(track, track.trouble.source in silent, now)
        for trouble in seen.values():
            self._note_presence(trouble, now)
        tracks = self._tracks.items()
        return {name: each.trouble for name, each in tracks if each.broken_for >= self._delay}

    def _note_presence(self, trouble: Trouble, now: float) -> None:
        if (track := self._tracks.get(trouble.name)) is None:
            if len(self._tracks) >= MOST_TRACKED:
                return
            track = self._tracks[trouble.name] = _Track(trouble, now, self._calm(trouble, now))
        if track.is_present:
            track.broken_for += now - track.seen_at
        track.seen_at, track.is_present = now, True
        if track.broken_for < self._delay:
            track.trouble = trouble  # Its words then stay, so that replicas need not write again.

    def _note_absence(self, track: _Track, is_unknown: bool, now: float) -> None:
        track.is_present = False
        if is_unknown:
            track.seen_at = now
        elif now - track.seen_at >= track.calm:
            name = track.trouble.name
            del self._tracks[name]
            if track.broken_for >= self._delay:
                self._mended.pop(name, None)
                self._mended[name] = now, track.calm
                if len(self._mended) > MOST_TRACKED:
                    del self._mended[next(iter(self._mended))]

    def _calm(self, trouble: Trouble, now: float) -> float:
        mended_at, calm = self._mended.get(trouble.name, (now, 0))
        if now - mended_at > MEMORY_SECONDS:
            return self._delay
        return max(self._delay, min(4 * calm, MEMORY_SECONDS))
