"""Which sessions the sweep must look at, found without a walk over all of them each time."""

from collections.abc import Iterable, Mapping

from ce_gateway.livepeer.session import Session

LOOK_AHEAD_MS = 5000


class Deadlines:
    """A session's `due` may be set freely while it is due. Otherwise only `hasten` lowers it."""

    def __init__(self, sessions: Mapping[str, Session]) -> None:
        self._sessions = sessions
        self._horizon = 0
        #: Holds, in order, every session that is due before the horizon.
        self._soon: dict[Session, None] = {}

    def hasten(self, session: Session) -> None:
        session.due = 0
        self._soon[session] = None

    def due(self, now: int) -> list[Session]:
        candidates: Iterable[Session] = self._soon
        if now >= self._horizon:
            self._horizon, candidates = now + LOOK_AHEAD_MS, self._sessions.values()
        self._soon = {
            each: None
            for each in candidates
            if each.due < self._horizon and self._sessions.get(each.id) is each
        }
        return [each for each in self._soon if each.due <= now]
