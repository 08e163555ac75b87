"""Small hooks beside the rules: what is refused though it is free, and what else is charged."""

from collections.abc import Awaitable, Callable, Iterable

from ce_gateway import Flow, Refusal, hookimpl
from ce_gateway_pricing.rules import Rules, Runner
from ce_gateway_pricing.spellings import (
    is_preflight,
)

#: `OrchestratorView.identify`.
Identify = Callable[[Flow], Awaitable[None]]


class FreeSessions:
    """The hook that keeps a free session from priced paths, since its calls are never charged."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    # Last, since another plugin may rewrite the path.
    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> None:
        session = flow.session
        if session is None or session.terms is not None or flow.kind != "call":
            return
        for rule in self._rules.find(flow.request, session.runner.app).rules:
            if rule and rule.is_for_calls and rule.price.usd:
                raise priced_path()


class KnownPayers:
    """The hook behind a rule's `needs_key`."""

    def __init__(self, rules: Rules, identify: Identify) -> None:
        self._rules, self._identify = rules, identify

    @hookimpl(trylast=True)
    def requestheaders(self, flow: Flow) -> Awaitable[None] | None:
        if flow.kind not in ("call", "reservation") or flow.runner is None:
            return None
        for rule in self._rules.find(flow.request, flow.runner.app).rules:
            if rule and rule.needs_key and not (rule.is_for_calls and flow.kind == "reservation"):
                is_passed_whole = flow.session is not None or not is_preflight(flow.request)
                return self._require_payer(flow) if is_passed_whole else None
        return None

    async def _require_payer(self, flow: Flow) -> None:
        await self._identify(flow)
        if flow.payer is None:
            text = "this is free, but only for a known payer: send an API key or a balance token"
            raise Refusal(401, text, reason="unknown_payer", headers={"WWW-Authenticate": "Bearer"})


class NotForSale:
    """The hook that refuses a call which is free only by an oversight. The flow's note says why."""

    # Last, since another plugin's meter may have a price for it.
    @hookimpl(trylast=True)
    def meter_usage(self, flow: Flow, runner: Runner) -> None:
        if (why := flow.notes.get(NotForSale)) is not None and not runner.price.usd:
            raise Refusal(403, why, reason="not_for_sale")


class ChargedAbandoned:
    """The hook behind `pricing.charge_abandoned`."""

    @hookimpl
    def charges_abandoned(self) -> bool:
        return True


class ChargedStatuses:
    """The hook behind `pricing.charge_statuses`."""

    def __init__(self, statuses: Iterable[int]) -> None:
        self._statuses = frozenset(statuses)

    @hookimpl
    def charges_status(self, status: int) -> bool | None:
        return status in self._statuses or None


def priced_path() -> Refusal:
    text = "this path has a price, which a call on a free session cannot pay"
    return Refusal(403, text, reason="priced_path")
