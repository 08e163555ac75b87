"""A facilitator over HTTP. An answer counts as a verdict only if it can be nothing else."""

import asyncio
import logging
import re
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from ce_gateway import Refusal
from ce_gateway.forwarding import NOT_SENT, Purpose, Target
from ce_gateway.gateway import Gateway
from ce_gateway.routing import parse_json
from ce_gateway_x402.credentials import CoinbaseKey, static_headers
from ce_gateway_x402.facilitators import failures
from ce_gateway_x402.facilitators.interface import Declined, NoVerdict, ProofRequest
from ce_gateway_x402.protocol.wire import SCHEME
from ce_gateway_x402.settings import X402Settings

log = logging.getLogger(__name__)

VERIFY_SECONDS, SETTLE_SECONDS = 10, 90
MAX_ANSWER = 256 << 10
MAX_SETTLEMENTS = 256
PENDING_PAUSE = 1.0
TRANSACTION = re.compile(r"0x[0-9a-fA-F]{64}")
_PENDING = "settlement_pending"


class _Kind(msgspec.Struct):
    scheme: str
    network: str


class _Supported(msgspec.Struct):
    kinds: list[_Kind]


class RemoteFacilitator:
    """The `Facilitator` at `facilitator_url`."""

    def __init__(self, gateway: Gateway, settings: X402Settings) -> None:
        headers = static_headers(settings.facilitator_headers)
        headers.setdefault("User-Agent", "ce-gateway")
        headers.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        self._target = Target(
            settings.facilitator_url or "", Purpose("facilitator"), (*headers.items(),)
        )
        self._fetch = gateway.proxy.fetch
        secret = settings.cdp_key_secret
        self._key = secret and CoinbaseKey(settings.cdp_key_id or "", secret.get_secret_value())
        self._network = settings.token.network
        self._settling = asyncio.Semaphore(MAX_SETTLEMENTS)

    async def verify(self, request: ProofRequest) -> None:
        status, fields = await self._ask("verify", request, VERIFY_SECONDS)
        if status >= 300 or fields.get("isValid") is not True:
            raise failures.of_verifying(status, fields, request.proof.authorization)

    async def settle(self, request: ProofRequest) -> str:
        deadline = monotonic() + SETTLE_SECONDS
        async with self._settling:
            if monotonic() > deadline - VERIFY_SECONDS:
                raise NoVerdict("too many settlements are waiting for it", sent=False)
            status, receipt = await self._ask("settle", request, deadline - monotonic())
            if receipt.get("errorReason") == _PENDING:
                return await self._wait_for_block(request, deadline)
        if transaction := _settled(status, receipt):
            return transaction
        if failures.may_have_reverted(receipt) and await self._is_short_and_unused(request):
            raise Declined(failures.SHORT_AND_UNUSED, "insufficient_funds")
        raise failures.of_settling(status, receipt, request.proof.authorization)

    async def check_support(self) -> None:
        """Only warns: a facilitator that is down now must not keep other rails from starting."""
        try:
            status, answer = await self._send("GET", "/supported", None, VERIFY_SECONDS)
            supported = parse_json(answer, _Supported)
        except NoVerdict as error:
            log.warning("x402.facilitator_url: cannot read /supported: %s", error)
        except Refusal:
            log.warning("x402.facilitator_url: cannot read /supported: it answered %d", status)
        else:
            if _Kind(SCHEME, self._network) not in supported.kinds:
                text = 'x402.facilitator_url: it does not list "%s" on %s'
                log.warning(text, SCHEME, self._network)

    async def _is_short_and_unused(self, request: ProofRequest) -> bool:
        """Proves a revert. Or one cent, promised to many calls, would leave many unknown."""
        try:
            _, verdict = await self._ask("verify", request, VERIFY_SECONDS)
        except NoVerdict:
            return False
        return verdict.get("invalidReason") == failures.SHORT_AND_UNUSED

    async def _wait_for_block(self, request: ProofRequest, deadline: float) -> str:
        """A transfer is on its way, so no later failure proves that the money has not moved."""
        while monotonic() < deadline - 2 * PENDING_PAUSE:
            await asyncio.sleep(PENDING_PAUSE)
            try:
                status, receipt = await self._ask("settle", request, deadline - monotonic())
            except NoVerdict as error:
                raise NoVerdict(str(error)) from None
            if transaction := _settled(status, receipt):
                return transaction
            if receipt.get("errorReason") != _PENDING:
                break
        raise NoVerdict("it did not confirm a pending transaction")

    async def _ask(
        self, route: str, request: ProofRequest, seconds: float
    ) -> tuple[int, dict[str, Any]]:
        """The status and the fields, of which an answer that is not a JSON object has none."""
        status, answer = await self._send("POST", f"/{route}", request.body, seconds)
        with suppress(Refusal):
            if isinstance(fields := parse_json(answer), dict):
                return status, fields
        return status, {}

    async def _send(
        self, method: str, path: str, body: bytes | None, seconds: float
    ) -> tuple[int, bytes]:
        """Raises `NoVerdict`."""
        target, headers = self._target, {}
        if self._key:
            token = self._key.token(method, target.authority, target.path + path)
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with asyncio.timeout(seconds):
                return await self._fetch(target, method, path, body, MAX_ANSWER, **headers)
        except TimeoutError:
            raise NoVerdict("it did not answer in time") from None
        except Refusal as failure:
            if failure.reason in NOT_SENT:
                raise NoVerdict(f"cannot connect: {failure.reason}", sent=False) from None
            raise NoVerdict(f"it gave no whole HTTP answer: {failure.message}") from None


def _settled(status: int, receipt: dict[str, Any]) -> str | None:
    """The transaction's hash, if the receipt is a plain success."""
    named = TRANSACTION.fullmatch(str(receipt.get("transaction")))
    return named[0].lower() if named and status < 300 and receipt.get("success") is True else None
