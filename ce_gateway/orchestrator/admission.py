"""Lets new work in: a slot, and a hold if it has a price."""

from collections.abc import Mapping
from functools import partial

from multidict import CIMultiDict

from ce_gateway.errors import Refusal
from ce_gateway.payments.billing import Billing, may_charge
from ce_gateway.payments.sale import LowBalance, Sale
from ce_gateway.proxy import cors
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.runners.registry import UnknownRunner
from ce_gateway.runners.runner import Runner
from ce_gateway.sessions.lifecycle import Sessions
from ce_gateway.sessions.session import Session
from ce_gateway.sessions.slots import CapacityExhausted, Slots

_FOR_SHARED_CACHES = ("public", "private", "s-maxage")


class Admission:
    def __init__(self, slots: Slots, sessions: Sessions, billing: Billing) -> None:
        self._slots = slots
        self._sessions = sessions
        self._billing = billing

    async def admit(self, runner: Runner, exchange: Exchange) -> tuple[Session, Sale | None]:
        flow, sale, outcome = exchange.flow, None, "failed"
        try:
            # Full comes before 402, so that nobody pays to find that out.
            if not self._slots.free(runner):
                await self._sessions.require_room(runner)
            if may_charge(flow.hooks):
                sale = await self._sale(runner, exchange)
            if runner.departure or not runner.healthy:
                raise UnknownRunner("the runner is unknown or not ready")
            try:
                flow.session = session = await self._sessions.open(runner, sale)
            except LowBalance:
                assert sale is not None
                raise await self._billing.challenge(flow, sale.quote, sale) from None
            outcome, session.client_ip = "success", flow.client_ip
        except CapacityExhausted:
            outcome = "full"
            raise
        except Refusal as refusal:
            outcome = "payment_required" if refusal.status == 402 else "refused"
            raise
        finally:
            runner.stats["session_reservations_total", outcome].value += 1
        if sale is not None:
            exchange.client.stamps += (partial(_stamp, self._billing.headers(sale), sale),)
        return session, sale

    async def _sale(self, runner: Runner, exchange: Exchange) -> Sale | None:
        """None if the work is free. Raises the 402."""
        flow = exchange.flow
        if (priced := await self._billing.quote(flow, runner)) is None:
            return None
        if (sale := await self._billing.verify(flow, *priced)) is not None:
            return sale
        if runner.unreachable:
            if not await exchange.can_reach(runner.target):
                text = "the app cannot be reached; try again"
                raise Refusal(503, text, reason="runner_down", headers={"Retry-After": "1"})
            runner.unreachable = False
        raise await self._billing.challenge(flow, priced[0])


def _stamp(ours: Mapping[str, str], sale: Sale, headers: CIMultiDict[str]) -> None:
    """The answer is one payer's, and may carry its token, so no shared cache may keep it."""
    headers.update(ours)
    headers.update(sale.collected)
    cors.expose(headers, *ours, *sale.collected)
    directives = ["private"]
    for directive in ",".join(headers.popall("Cache-Control", ())).split(","):
        if directive and not directive.strip().lower().startswith(_FOR_SHARED_CACHES):
            directives.append(directive.strip())
    headers["Cache-Control"] = ", ".join(directives)
    for name in ("CDN-Cache-Control", "Surrogate-Control", "X-Accel-Expires"):
        headers.popall(name, None)
