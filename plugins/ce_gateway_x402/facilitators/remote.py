"""A facilitator over HTTP. An answer counts as a verdict only if it can be nothing else."""

import asyncio
import logging
import re
from time import monotonic
from typing import TypeVar

import msgspec

from ce_gateway import Refusal
from ce_gateway.forwarding import NOT_SENT, Purpose, Target
from ce_gateway.gateway import Gateway
from ce_gateway.routing import parse_json
from ce_gateway_x402.credentials import CoinbaseKey, parse_headers
from ce_gateway_x402.facilitators.interface import OTHER_CAUSE, Declined, NoVerdict, Request
from ce_gateway_x402.protocol.wire import SCHEME
from ce_gateway_x402.settings import X402Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

VERIFY_SECONDS, SETTLE_SECONDS = 10, 90
MAX_ANSWER = 256 << 10
MAX_SETTLEMENTS = 256
PENDING_PAUSE = 1.0
TRANSACTION = re.compile(r"0x[0-9a-fA-F]{64}")
_PENDING = "settlement_pending"
_UNDECIDED = re.compile(r"pending|timed_out|timeout|unexpected")


class _Verdict(msgspec.Struct, rename="camel"):
    is_valid: bool
    invalid_reason: str | None = None


class _Receipt(msgspec.Struct, rename="camel"):
    success: bool
    transaction: str | None = None
    error_reason: str | None = None


class _Kind(msgspec.Struct):
    scheme: str
    network: str


class _Supported(msgspec.Struct):
    kinds: list[_Kind]


class RemoteFacilitator:
    def __init__(self, gateway: Gateway, settings: X402Settings) -> None:
        lines = settings.facilitator_headers
        headers = parse_headers(lines.get_secret_value() if lines else "")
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

    async def verify(self, request: Request) -> None:
        status, verdict = await self._ask("POST", "verify", request.body, _Verdict, VERIFY_SECONDS)
        if not verdict.is_valid:
            raise _refusal(status, verdict.invalid_reason)
        if status >= 300:
            raise NoVerdict(f"it approved with status {status}")

    async def settle(self, request: Request) -> str:
        deadline = monotonic() + SETTLE_SECONDS
        async with self._settling:
            if monotonic() > deadline - VERIFY_SECONDS:
                raise NoVerdict("too many settlements are waiting for it", sent=False)
            status, receipt = await self._settle(request, deadline)
            if not receipt.success and receipt.error_reason != _PENDING:
                raise _refusal(status, receipt.error_reason)
            # From here a refusal proves nothing: a success that is repeated gets one too.
            while receipt.error_reason == _PENDING and monotonic() < deadline - 2 * PENDING_PAUSE:
                await asyncio.sleep(PENDING_PAUSE)
                try:
                    status, receipt = await self._settle(request, deadline)
                except NoVerdict as error:
                    raise NoVerdict(str(error)) from None
        transaction = receipt.transaction or ""
        if receipt.success and status < 300 and TRANSACTION.fullmatch(transaction):
            return transaction.lower()
        raise NoVerdict(f"it named no settled transaction: {_printable(receipt.error_reason)}")

    async def check_support(self) -> None:
        """Only warns: a facilitator that is down now must not keep other rails from starting."""
        try:
            _, supported = await self._ask("GET", "supported", None, _Supported, VERIFY_SECONDS)
        except NoVerdict as error:
            log.warning("x402.facilitator_url: cannot read /supported: %s", error)
            return
        if _Kind(SCHEME, self._network) not in supported.kinds:
            log.warning('x402.facilitator_url: it does not list "%s" on %s', SCHEME, self._network)

    async def _settle(self, request: Request, deadline: float) -> tuple[int, _Receipt]:
        return await self._ask("POST", "settle", request.body, _Receipt, deadline - monotonic())

    async def _ask(
        self, method: str, route: str, body: bytes | None, shape: type[T], seconds: float
    ) -> tuple[int, T]:
        status, answer = await self._send(method, f"/{route}", body, seconds)
        try:
            return status, parse_json(answer, shape)
        except Refusal:
            # With these it has turned the gateway away, and not looked at the proof.
            sent = status not in (401, 403, 404, 429)
            raise NoVerdict(f"it answered {status}, with no verdict", sent) from None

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


def _refusal(status: int, reason: str | None) -> Declined | NoVerdict:
    declined = Declined(said := _printable(reason))
    is_own_fault = status not in (200, 400, 402) and declined.cause == OTHER_CAUSE
    if is_own_fault or _UNDECIDED.search(said):
        return NoVerdict(f"it answered {status}, {said}")
    return declined


def _printable(reason: str | None) -> str:
    return re.sub(r"[^ -~]", "?", (reason or "no reason given")[:120])
