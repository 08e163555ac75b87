"""Whether the signer's account can back its tickets."""

from time import monotonic

from ce_gateway.gateway import Gateway
from ce_gateway_tickets.chain.interface import Chain, ChainUnavailable, Funds, Head
from ce_gateway_tickets.protocol.ticket import Params
from ce_gateway_tickets.settings import require_chain

MAX_REMEMBERED = 1000


class OwnFunds:
    """The signer's deposit and reserve, as last read."""

    def __init__(self, gateway: Gateway, chain: Chain, account: bytes, multiplier: int) -> None:
        settings = require_chain(gateway.config, "signer")
        self._chain = chain
        self._account = account
        self._multiplier = multiplier
        self._max_age = settings.max_head_age
        self._last_seen: dict[bytes, tuple[float, Funds]] = {}
        self._fault: str | None = "its funds have not been read yet"
        self._deposit, self._reserve = (
            gateway.metrics.gauge(f"signer_{name}_wei", f"The signer's {name}.").labels()
            for name in ("deposit", "reserve")
        )
        gateway.readiness("payer", lambda: self._fault)
        gateway.every(settings.poll_interval, self.poll, delay=True)

    async def fault_with(self, params: Params) -> str | None:
        """Why such a ticket must not be signed, if there is a reason. Raises `ChainUnavailable`."""
        funds = await self._funds(params.recipient)
        if fault := _unfunded(funds, self._chain.head()):
            return fault
        if not funds.claimable:
            return "this orchestrator can claim none of the signer's reserve"
        if params.face_value * self._multiplier > funds.deposit:
            return "the ticket's face value is too large for the signer's deposit"
        return None

    async def poll(self) -> None:
        try:
            funds = await self._funds(self._account)
            self._fault = _unfunded(funds, self._chain.head())
        except ChainUnavailable:
            self._fault = "its funds cannot be read"
        else:
            self._deposit.value, self._reserve.value = funds.deposit, funds.reserve

    async def _funds(self, recipient: bytes) -> Funds:
        """A session has only seconds paid ahead, so a recent answer stands in for a failed read."""
        try:
            funds = await self._chain.funds(self._account, recipient)
        except ChainUnavailable:
            seen = self._last_seen.get(recipient)
            if seen is None or monotonic() - seen[0] > self._max_age:
                raise
            return seen[1]
        self._last_seen.pop(recipient, None)
        self._last_seen[recipient] = (monotonic(), funds)
        if len(self._last_seen) > MAX_REMEMBERED:
            del self._last_seen[next(iter(self._last_seen))]
        return funds


def _unfunded(funds: Funds, head: Head) -> str | None:
    if not (funds.deposit and funds.reserve):
        return "the signer's account needs a deposit and a reserve; see ce-gateway chain"
    if funds.unlocking(head):
        return "the signer's funds are being unlocked; see ce-gateway chain"
    return None
