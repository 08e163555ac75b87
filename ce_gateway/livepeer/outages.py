"""Finds out when the app of a session by the hour cannot serve, so that the time is not charged."""

from ce_gateway.apps.endpoint import Endpoint
from ce_gateway.apps.health import Health
from ce_gateway.livepeer.session import Session
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.proxy.exchange import Exchange

#: How late a sign of life may be before the app is probed, and how often an outage is stored.
LATE_MS = STORE_EVERY_MS = 1000


class Outages:
    """What has been stored of each endpoint's outage, and what each silent app has last sent."""

    def __init__(self, sessions: Sessions, health: Health) -> None:
        self._sessions = sessions
        self._health = health
        self._silence = round(sessions.calls.fleet.settings.heartbeat_interval * 1000) + LATE_MS
        self._stored_until: dict[Endpoint, int] = {}
        self._carried: dict[Session, int] = {}

    def review(self) -> None:
        now = self._sessions.calls.clock.now()
        hourly = self._sessions.hourly
        carried = self._carried
        self._carried = {}
        self._stored_until = {each: self._stored_until.get(each, 0) for each in hourly}
        for endpoint, sessions in hourly.items():
            runner = next(iter(sessions)).runner
            if runner.is_stand_in:
                continue
            if endpoint.is_in_doubt or now - endpoint.seen_at > self._silence:
                self._health.probe(endpoint)
            if runner.is_watched and now - runner.seen_at > self._silence:
                for session in sessions:
                    self._note_service(session, carried.get(session), now)
            since, until = endpoint.outage(now)
            if until - self._stored_until[endpoint] > (STORE_EVERY_MS if until == now else 0):
                self._stored_until[endpoint] = until
                for session in sessions:
                    self._sessions.excuse(session, since, until)

    def _note_service(self, session: Session, before: int | None, now: int) -> None:
        """An answer that goes on shows that the app serves. A reader that only waits does not."""
        flows = (each for each in session.streams if isinstance(each, Exchange))
        self._carried[session] = carried = sum(flow.client.carried for flow in flows)
        if before is not None and carried > before:
            session.served_at = now
