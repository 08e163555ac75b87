"""Reads the body of `/generate-live-payment`."""

import base64
from fractions import Fraction
from typing import Any, NamedTuple

from ce_gateway.money import exact
from ce_gateway.routing import parse_json
from ce_gateway_signer.errors import invalid
from ce_gateway_signer.state import Kind
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol.ticket import Params
from ce_gateway_tickets.protocol.wire_pb2 import OrchestratorInfo

UNITS = {"live": "seconds", "fixed": "fixed"}


class PaymentOrder(NamedTuple):
    """A request for one payment. Its shape is checked; its ceiling and state are not."""

    kind: Kind
    info: OrchestratorInfo
    params: Params
    price: Fraction
    manifest_id: str
    app: str
    max_price: object
    state: bytes
    state_signature: bytes

    @property
    def full_price(self) -> Fraction:
        """What ceilings are for. `price` may leave out what our balance at the seller covers."""
        return max(self.price, Fraction(self.info.full_price))


def read_order(body: bytes) -> PaymentOrder:
    try:
        return _order(members(parse_json(body), "the body"))
    except ValueError as error:
        raise invalid(str(error)) from None


def members(value: object, what: str) -> dict[str, Any]:
    """A JSON object as Go reads one: keys in any case, and null for absent. Raises ValueError."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return {key.lower(): member for key, member in value.items() if member is not None}


def text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name.lower(), "")
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string")
    return value


def read_ceiling(value: object, kind: Kind) -> Fraction:
    """A `maxPrice` in wei. Raises ValueError."""
    fields = members(value, "maxPrice")
    try:
        price = exact(fields.get("price"))
    except ValueError as error:
        raise ValueError(f"maxPrice.price {error}") from None
    if not price:
        raise ValueError("maxPrice.price must be more than zero")
    for name, wanted in (("currency", "wei"), ("unit", UNITS[kind])):
        if text(fields, name).strip().lower() != wanted:
            raise ValueError(f'maxPrice.{name} must be "{wanted}" for a {kind} payment')
    return price


def _order(fields: dict[str, Any]) -> PaymentOrder:
    kind = fields.get("type")
    if kind not in ("live", "fixed"):
        raise ValueError('type must be "live" or "fixed"')
    if fields.get("capabilities"):
        raise ValueError("capabilities are not supported; leave them out")
    if not (challenge := text(fields, "orchestrator")):
        raise ValueError("orchestrator is required; pass the challenge's payment_params")
    try:
        info = wire.decode(OrchestratorInfo, challenge)
        params = wire.read_params(info.ticket_params)
    except wire.Malformed as error:
        raise ValueError(f"orchestrator: {error}") from None
    info.DiscardUnknownFields()
    token, price = info.auth_token, info.price_info
    if not (token.token and token.session_id):
        raise ValueError("orchestrator: its auth token is incomplete")
    if price.pricePerUnit <= 0 or price.pixelsPerUnit <= 0:
        raise ValueError("orchestrator: both parts of its price must be positive")
    state = members(fields.get("state", {}), "state")
    return PaymentOrder(
        kind,
        info,
        params,
        Fraction(price.pricePerUnit, price.pixelsPerUnit),
        text(fields, "ManifestID") or token.session_id,
        text(fields, "app"),
        fields.get("maxprice"),
        _binary(state, "state"),
        _binary(state, "sig"),
    )


def _binary(state: dict[str, Any], name: str) -> bytes:
    try:
        return base64.b64decode(text(state, name), validate=True)
    except ValueError:
        raise ValueError(f"state.{name} must be Base64") from None
