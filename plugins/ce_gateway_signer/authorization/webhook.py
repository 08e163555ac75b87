"""The authorization webhook, as an `authorize_signing` plugin."""

import hashlib
import logging
import time
from fractions import Fraction
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from pydantic import SecretStr

from ce_gateway import Refusal, hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.routing import encode_json, parse_json, read_answer
from ce_gateway.settings import http_url
from ce_gateway_signer.approval import AUTH_ID, Approval
from ce_gateway_signer.header_file import parse_headers
from ce_gateway_signer.order import members, read_ceiling, text
from ce_gateway_signer.state import Kind, PaymentState

log = logging.getLogger(__name__)

TIMEOUT = 5.0


class Decision(NamedTuple):
    """The webhook's answer."""

    status: int
    auth_id: str = ""
    expiry: int = 0
    max_price: Fraction | None = None


class AuthWebhook:
    """The hook that asks the operator's webhook. The session's state remembers its yes."""

    def __init__(self, gateway: Gateway, url: SecretStr, headers: SecretStr | None) -> None:
        self._url = http_url(url.get_secret_value())
        given = parse_headers(headers)
        self._headers = CIMultiDict(given)
        self._headers.setdefault("Content-Type", "application/json")
        policy = [str(self._url), sorted(given, key=lambda header: header[0])]
        self._policy = hashlib.sha256(encode_json(policy)).hexdigest()
        self._http = gateway.client(timeout=aiohttp.ClientTimeout(TIMEOUT, ceil_threshold=60))
        metrics = gateway.metrics
        self._requests = metrics.counter(
            "signer_auth_webhook_requests_total", "Webhook calls.", ("status", "outcome")
        )
        self._duration = metrics.histogram(
            "signer_auth_webhook_duration_seconds", "Time to the webhook's decision."
        ).labels()
        self._cache_hits = metrics.counter(
            "signer_auth_cache_hits_total", "Payments made on an earlier approval."
        ).labels()

    @hookimpl
    async def authorize_signing(
        self, headers: CIMultiDictProxy[str], state: PaymentState
    ) -> Approval:
        claim = _readable(headers.get(AUTH_ID, ""))
        cached = state.auth_policy == self._policy and state.auth_expiry > time.time()
        # A session with no identity would take on a claim that the webhook has never seen.
        if cached and (state.auth_id or not claim):
            self._cache_hits.value += 1
            ceiling = Fraction(state.auth_max_price) if state.auth_max_price else None
            # Any other claim is left to stand, and is refused as a change of identity.
            return Approval(state.auth_id if claim == state.auth_claim else "", ceiling)
        decision = await self._ask(headers, state)
        if decision.status != 200:
            message = f"the payment was not authorized (status {decision.status})"
            raise Refusal(decision.status, message, reason="not_authorized")
        ceiling = decision.max_price
        state.auth_expiry, state.auth_policy = decision.expiry, self._policy
        state.auth_max_price = decimal_text(ceiling, MAX_DIGITS) if ceiling else ""
        state.auth_claim = claim
        return Approval(decision.auth_id, ceiling)

    async def _ask(self, headers: CIMultiDictProxy[str], state: PaymentState) -> Decision:
        listed: dict[str, list[str]] = {}
        for name, value in headers.items():
            # Webhooks written in Go look names up in this spelling.
            listed.setdefault(_canonical(name), []).append(_readable(value))
        body = encode_json({"headers": listed, "state": state})
        began = time.perf_counter()
        status = 0
        outcome = "error"
        try:
            async with self._http.post(
                self._url, data=body, headers=self._headers, allow_redirects=False
            ) as response:
                if (status := response.status) != 200:
                    raise ValueError(f"it answered HTTP {status}; a decision needs HTTP 200")
                decision = _decision(parse_json(await read_answer(response)), state.type)
            outcome = "success" if decision.status == 200 else "denied"
            return decision
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failed(f"it gave no answer ({type(error).__name__})") from None
        except (ValueError, Refusal) as error:
            raise _failed(str(error)) from None
        finally:
            self._requests.labels(str(status), outcome).value += 1
            self._duration.observe(time.perf_counter() - began)


def _decision(reply: object, kind: Kind) -> Decision:
    fields = members(reply, "its answer")
    status, expiry = fields.get("status"), fields.get("expiry", 0)
    if type(status) is not int or not (status == 200 or 400 <= status <= 599):
        raise ValueError("status must be 200, or from 400 to 599")
    if type(expiry) is not int or expiry.bit_length() > 63:
        raise ValueError("expiry must be whole Unix seconds")
    text(fields, "reason")
    if status != 200:
        return Decision(status)
    ceiling = read_ceiling(fields["maxprice"], kind) if "maxprice" in fields else None
    return Decision(status, text(fields, "auth_id"), expiry, ceiling)


def _failed(cause: str) -> Refusal:
    log.warning("the authorization webhook failed: %s", cause)
    return Refusal(502, "the authorization webhook failed", reason="webhook_failed")


def _canonical(name: str) -> str:
    return "-".join(map(str.capitalize, name.split("-")))


def _readable(value: str) -> str:
    return value.encode(errors="replace").decode()
