"""The signer's listener."""

import asyncio
import logging
import string
from time import perf_counter
from urllib.parse import quote

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.routing import json_response, read_body
from ce_gateway_discovery.signer_listing import SignerListing
from ce_gateway_signer.authorization.locality import require_local
from ce_gateway_signer.authorization.webhook import AuthWebhook
from ce_gateway_signer.funds import OwnFunds
from ce_gateway_signer.header_file import parse_headers
from ce_gateway_signer.order import PaymentOrder, read_order
from ce_gateway_signer.settings import SignerSettings
from ce_gateway_signer.signatures import Signatures
from ce_gateway_signer.signer import SignedPayment, Signer
from ce_gateway_tickets.chain.network import network_of
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.protocol.signer_api import NOTHING_OWED, REFRESH
from ce_gateway_tickets.protocol.ticket import identity_message

log = logging.getLogger(__name__)

MAX_CONCURRENT = 64
MAX_LISTINGS = 1024
LISTING = "/discover-orchestrators"
DEADLINE = 30.0
#: What went wrong inside is in the log and the metrics, and is not the client's to see.
_GENERIC = {500: "the payment could not be made", 503: "the signer is unavailable; try again"}
_OUTCOMES = {200: "success", REFRESH: "refresh", NOTHING_OWED: "skipped"}


async def serve(gateway: Gateway, settings: SignerSettings) -> None:
    network = await network_of(gateway)
    signatures = await Signatures.open(gateway, settings)
    address = checksummed(signatures.address)
    funds = OwnFunds(gateway, network.chain, signatures.address, settings.deposit_multiplier)
    await funds.poll()
    if settings.auth_webhook:
        gateway.register(AuthWebhook(gateway, settings.auth_webhook, settings.auth_webhook_headers))
    await gateway.hooks.signer_started.each(address=address)
    (identity,) = await signatures.sign([identity_message(signatures.address)])
    api = SignerRoutes(
        gateway,
        Signer(gateway, settings, network, signatures, funds),
        {"address": address, "signature": f"0x{identity.hex()}"},
        open_to_all=settings.allow_unauthorized,
    )
    listing = SignerListing(gateway, settings, parse_headers(settings.orchestrator_webhook_headers))
    router = gateway.router("signer", body=_error_body, limit=MAX_CONCURRENT)
    router.add("POST", "/sign-orchestrator-info", api.sign_orchestrator_info)
    router.add("POST", "/generate-live-payment", api.generate_live_payment)
    # Slots of its own, or clients that do not read a long listing would stop the signing.
    listings = gateway.router("signer", body=_error_body, limit=MAX_LISTINGS)
    listings.add("GET", LISTING, listing.discover_orchestrators)

    async def route(request: web.BaseRequest) -> web.StreamResponse:
        return await (listings if request.rel_url.raw_path == LISTING else router)(request)

    gateway.listen("signer", settings, route, router)
    log.info("the signer pays from %s", address)


def _error_body(message: str) -> object:
    return {"error": {"message": message}}


class SignerRoutes:
    """The routes that sign, with their metrics."""

    def __init__(
        self, gateway: Gateway, signer: Signer, identity: dict[str, str], open_to_all: bool
    ) -> None:
        self._hooks = gateway.hooks
        self._open_to_all = open_to_all
        self._signer = signer
        self._identity = identity
        metrics = gateway.metrics
        self._payments = metrics.counter(
            "signer_payments_total", "Requests for a payment.", ("type", "outcome")
        )
        self._duration = metrics.histogram(
            "signer_payment_duration_seconds", "Time to make or refuse a payment.", ("type",)
        )
        self._tickets, self._fees, self._value = (
            metrics.counter(f"signer_{name}_total", text, ("type",))
            for name, text in (
                ("tickets", "Tickets signed and recorded."),
                ("fees_wei", "Fees that they paid."),
                ("ticket_value_wei", "Their expected value."),
            )
        )

    async def sign_orchestrator_info(self, request: web.BaseRequest) -> web.Response:
        self._admit(request)
        return json_response(self._identity)

    async def generate_live_payment(self, request: web.BaseRequest) -> web.Response:
        self._admit(request)
        deadline = asyncio.get_running_loop().time() + DEADLINE
        order = read_order(await read_body(request))
        began = perf_counter()
        try:
            async with asyncio.timeout_at(deadline):
                signed = await self._signer.pay(order, request.headers)
        except TimeoutError:
            self._count(order, 503, began)
            raise Refusal(503, _GENERIC[503], reason="deadline") from None
        except Refusal as refusal:
            self._count(order, refusal.status, began)
            raise _for_client(refusal, order) from None
        self._count(order, 200, began, signed)
        return json_response(signed.reply)

    def _admit(self, request: web.BaseRequest) -> None:
        if not self._open_to_all and not self._hooks.authorize_signing.implementations:
            require_local(request)

    def _count(
        self, order: PaymentOrder, status: int, began: float, signed: SignedPayment | None = None
    ) -> None:
        outcome = _OUTCOMES.get(status, "rejected" if status < 500 else "error")
        self._payments.labels(order.kind, outcome).value += 1
        self._duration.labels(order.kind).observe(perf_counter() - began)
        if signed:
            self._tickets.labels(order.kind).value += signed.tickets
            self._fees.labels(order.kind).value += float(signed.fee)
            self._value.labels(order.kind).value += float(signed.value)


def _for_client(refusal: Refusal, order: PaymentOrder) -> Refusal:
    status = refusal.status
    headers = dict(refusal.headers or {})
    if status in _GENERIC:
        log.debug("no payment was made: %s", refusal.message)
    if status == REFRESH:
        headers["Livepeer-Orchestrator-URL"] = quote(order.info.transcoder, string.punctuation)
    message = _GENERIC.get(status, refusal.message)
    return Refusal(status, message, reason=refusal.reason, headers=headers)
