"""The routes that move money outside a call: top-ups, and a look at a balance."""

from dataclasses import dataclass

from aiohttp import web

from ce_gateway.apps.spec import PERSISTENT, SINGLE_SHOT
from ce_gateway.errors import Refusal
from ce_gateway.flow import Flow, RunnerView
from ce_gateway.livepeer.control import OK
from ce_gateway.livepeer.session import Session, UnknownSession
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.money import Terms
from ce_gateway.payments.challenges import SECONDS_LEFT, balance_headers
from ce_gateway.payments.stored_sale import Funded
from ce_gateway.payments.tariffs import SECONDS_AHEAD
from ce_gateway.payments.types import Payment
from ce_gateway.routing import Router, json_response
from ce_gateway.runtime.tasks import shielded

PRIVATE = {"Cache-Control": "no-store"}


@dataclass
class _RootCall:
    """A call by the hour at any replica's root, as a `SessionView`."""

    id: str
    runner: RunnerView
    rail: str
    payer: str
    terms: Terms
    mode: str = SINGLE_SHOT


class PaymentRoutes:
    def __init__(self, router: Router, sessions: Sessions) -> None:
        self._sessions, self._calls, self._sales = sessions, sessions.calls, sessions.calls.sales
        router.add("POST", "/apps/{runner_id}/session/{session_id}/payment", self.payment)
        router.add("GET", "/balance", self.balance)

    async def payment(
        self, request: web.BaseRequest, runner_id: str, session_id: str
    ) -> web.Response:
        flow = self.flow_of(request)
        flow.session = session = await self._find(runner_id, session_id)
        flow.runner, flow.rail, flow.payer = session.runner, session.rail, session.payer
        payment, token = await self._sales.verify_top_up(flow, session)
        funded = await shielded(self._top_up(session, payment))
        headers = balance_headers(funded.balance, funded.held, token) | PRIVATE
        headers[SECONDS_LEFT] = str(funded.seconds_left)
        if not (payment.proof or funded.added) and funded.seconds_left < SECONDS_AHEAD - 1:
            raise Refusal(402, "the balance is used up", reason="underpaid", headers=headers)
        return json_response(payment.reply or OK, headers=headers)

    async def balance(self, request: web.BaseRequest) -> web.Response:
        return json_response(await self._sales.balance(self.flow_of(request)), headers=PRIVATE)

    def flow_of(self, request: web.BaseRequest) -> Flow:
        flow = self._calls.front.open(request, "payment", "", "/")
        if not flow.hooks.accept_payment.implementations:
            raise Refusal(404, "this orchestrator takes no payments", reason="payments_off")
        return flow

    async def _find(self, runner_id: str, session_id: str) -> Session | _RootCall:
        try:
            return await self._sessions.find(runner_id, session_id)
        except UnknownSession:
            sale, runner = (
                await self._sales.timed_sale(session_id),
                self._calls.fleet.offers.get(runner_id),
            )
            if sale is None or runner is None or sale.terms.runner_id != runner_id:
                raise
            return _RootCall(session_id, runner, sale.terms.rail, sale.payer, sale.terms)

    async def _top_up(self, session: Session | _RootCall, payment: Payment) -> Funded:
        if isinstance(session, Session) and session.mode == PERSISTENT:
            session.active_at = self._calls.clock.now()
            funded = await self._sessions.fund(session, payment)
        else:
            funded = await self._sales.top_up(session.id, payment, self._calls.clock.now())
        payment.credited()
        return funded
