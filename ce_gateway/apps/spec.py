"""A runner's description of itself, from a heartbeat or a file."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ce_gateway.addresses.urls import as_http, socket_path
from ce_gateway.money import Price
from ce_gateway.settings import http_url

DRAINING = "draining"
PERSISTENT, SINGLE_SHOT = "persistent", "single-shot"
Text = Annotated[str, Meta(max_length=256)]


class InvalidRunner(Exception):
    pass


class Gpu(msgspec.Struct, frozen=True, omit_defaults=True):
    id: Text = ""
    name: Text = ""
    vram_mb: Annotated[int, Meta(ge=0, le=1 << 40)] = 0


class PriceInfo(msgspec.Struct, frozen=True):
    price: Decimal = Decimal(0)
    currency: Text = "usd"
    unit: Text = "hour"


class RunnerSpec(msgspec.Struct, frozen=True):
    runner_url: str
    """An absolute http(s) URL of up to 4,096 characters. It may have a path and a query."""
    app: Text
    """The name that clients search for, in up to 256 characters."""
    mode: Text = PERSISTENT
    """`persistent`, which clients reserve, or `single-shot`, which they call directly."""
    capacity: Annotated[int, Meta(ge=0, le=10_000)] = 1
    """Sessions at once, up to 10,000. Lowering it ends no session."""
    status: Text = "ready"
    """Any other text, of up to 256 characters, hides the runner. Its sessions then get 404, unless
    the status is `draining`."""
    proxy: bool = False
    """Give clients a generated proxy's URL for the app."""
    version: Text = ""
    """Text that discovery publishes as given, of up to 256 characters."""
    metadata: Annotated[str, Meta(max_length=16_384)] = ""
    """Text that discovery publishes as given, of up to 16,384 characters."""
    gpu: Gpu = Gpu()
    """A table of `id`, `name` and `vram_mb`, or the GPU's index."""
    price_info: PriceInfo = PriceInfo()
    """A table of `price`, `currency` and `unit`. The price is an exact decimal, the currency is
    `usd`, and the unit is `hour` or `fixed`. A TOML file must give the unit; elsewhere it is `hour`
    by default. With a rail on, a runner must give a price, even 0, unless a rule or a plugin prices
    it."""
    pool: Text = ""
    """One of `orchestrator.pools`."""
    preserve_host: bool = False
    """Send the runner the client's `Host`."""
    #: False if it gave no price at all, which is not the same as a price of zero.
    states_price: bool = True

    @property
    def price(self) -> Price:
        return Price.of(self.price_info.price, self.price_info.unit)


def parse_spec(given: Mapping[str, Any], by_operator: bool = False) -> RunnerSpec:
    """Apply the defaults and rules. Null counts as absent, and unknown fields are ignored."""
    fields = _present(given)
    prices = fields.get("price_info")
    fields["states_price"] = isinstance(prices, dict) and "price" in prices
    if type(fields.get("gpu")) is int:
        if fields["gpu"] < 0:
            raise InvalidRunner("gpu must not be negative")
        fields["gpu"] = {"id": str(fields["gpu"])}
    try:
        spec = msgspec.convert(fields, RunnerSpec)
    except msgspec.ValidationError as error:
        raise InvalidRunner(str(error).replace("`$.", "`")) from None
    try:
        if not (by_operator and socket_path(spec.runner_url)):
            http_url(as_http(spec.runner_url))
    except ValueError as error:
        raise InvalidRunner(f"runner_url {error}") from None
    try:
        _ = spec.price
    except ValueError as error:
        raise InvalidRunner(f"price_info: {error}") from None
    if spec.price_info.currency.strip().lower() not in ("", "usd"):
        raise InvalidRunner('price_info: currency must be "usd"')
    if not spec.app.strip() or re.search(r"[\x00-\x1f\x7f]", spec.app):
        raise InvalidRunner("app must be a name, without control characters")
    mode = spec.mode.strip().lower().replace("_", "-") or PERSISTENT
    if mode not in (PERSISTENT, SINGLE_SHOT):
        raise InvalidRunner('mode must be "persistent" or "single-shot"')
    return msgspec.structs.replace(
        spec,
        app=spec.app.strip(),
        mode=mode,
        capacity=spec.capacity or 1,
        status=spec.status.strip().lower() or "ready",
    )


def _present(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in given.items() if value is not None}
    for name in ("gpu", "price_info"):
        if isinstance(fields.get(name), dict):
            fields[name] = {key: value for key, value in fields[name].items() if value is not None}
    return fields
