"""The one session that every request to a persistent runner shares."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from ce_gateway import Refusal
from ce_gateway.forwarding import Target
from ce_gateway.gateway import Gateway
from ce_gateway.routing import shielded
from ce_gateway_payer.answers import Answer, NoAnswer, call
from ce_gateway_payer.runners import RemoteRunner
from ce_gateway_payer.spending.budget import Unsuitable
from ce_gateway_payer.spending.buying import Buyer, Order

log = logging.getLogger(__name__)

RESERVE_SECONDS = 15


class _NoSession(Refusal):
    """The runner answered a reservation, but not with a session that we can use."""


@dataclass
class Session:
    """A reservation at a persistent runner, and the order that pays for it."""

    runner: RemoteRunner
    app_url: str
    control_url: str
    target: Target
    order: Order
    #: Whether its seller is known to send `Gateway-Refusal`.
    gives_reasons: bool = False
    requests: int = 0
    used_at: float = field(default_factory=monotonic)


class Sessions:
    """The current session. It is reserved when needed, and stopped when idle."""

    def __init__(self, gateway: Gateway, buyer: Buyer, idle_timeout: float) -> None:
        self._http = buyer.http
        self._buyer = buyer
        self._idle_timeout = idle_timeout
        self._session: Session | None = None
        self._changing = asyncio.Lock()
        if idle_timeout:
            gateway.every(min(idle_timeout / 2, 1), self._stop_if_idle)
        gateway.on_close(self._close)

    @property
    def current(self) -> Session | None:
        session = self._session
        if session and session.order.funding and session.order.funding.session_over:
            session.order.close()
            self._session = None
        return self._session

    async def reserve(self, runner: RemoteRunner, headers: Mapping[str, str]) -> Session:
        """It goes on if the client leaves, or a paid session would be left running unseen."""

        async def once() -> Session:
            try:
                self._session = self.current or await self._reserve(runner, headers)
                return self._session
            finally:
                self._changing.release()

        # The wait is not shielded: nothing is bought for a client that left before its turn.
        await self._changing.acquire()
        return await shielded(once())

    async def stop(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            session.order.close()
            await shielded(self._send_stop(session.control_url))

    async def is_over(self, session: Session, answer: Answer) -> bool:
        """Whether a request's answer came from the orchestrator, which has no such session."""
        if answer.refusal or answer.status != 404 or session.gives_reasons:
            return answer.session_over
        # An older seller's 404 looks like an app's, so ask a route that no app answers.
        try:
            probe = await call(self._http, "POST", f"{session.control_url}/payment")
        except NoAnswer:
            return False
        session.gives_reasons = bool(probe.refusal)
        return (probe.status, probe.body) == (404, answer.body) and not probe.refusal

    async def _reserve(self, runner: RemoteRunner, headers: Mapping[str, str]) -> Session:
        async def post(more: Mapping[str, str], pays: bool) -> Answer:
            sent = {**headers, **more}
            return await call(self._http, "POST", runner.url, headers=sent, seconds=RESERVE_SECONDS)

        order = Order(self._buyer, runner, post)
        try:
            control_url, app_url = _read_reservation(runner, await order.place())
        except BaseException as error:
            order.close()
            if isinstance(error, NoAnswer | _NoSession):
                kind = Refusal if order.sent_proof else Unsuitable
                raise kind(error.status, error.message, reason=error.reason) from None
            raise
        log.info("reserved a session at %s", runner.url)
        target = Target(app_url, runner.target.purpose, long_polls=True)
        return Session(runner, app_url, control_url, target, order)

    async def _send_stop(self, control_url: str) -> None:
        with suppress(NoAnswer):
            await call(self._http, "POST", f"{control_url}/stop")

    async def _stop_if_idle(self) -> None:
        session = self._session
        unused = session and not session.requests and monotonic() - session.used_at
        if session and session.order.funding and (unused or 0) > self._idle_timeout:
            log.info("stopping the idle session")
            await self.stop(session)

    async def _close(self) -> None:
        async with self._changing:
            if self._session:
                await self.stop(self._session)


def _read_reservation(runner: RemoteRunner, answer: Answer) -> tuple[str, str]:
    if answer.status != 200:
        status = answer.status if 400 <= answer.status <= 599 else 502
        raise _NoSession(status, f"the runner gave no session: {answer.error}", reason="no_session")
    try:
        control_url = runner.own(answer.fields.get("control_url"), "control_url")
    except Unsuitable as error:
        raise _NoSession(error.status, error.message, reason=error.reason) from None
    try:
        app_url = runner.own(answer.fields.get("app_url"), "app_url")
    except Unsuitable:
        # A generated URL may be on a host of its own. This one reaches the same app.
        app_url = f"{control_url}/app"
    return control_url, app_url
