"""The `[pricing]` and `[mcp]` sections."""

import re
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ce_gateway import Price
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.settings import Amount, AnyCase, Section, Size, written

if TYPE_CHECKING:
    from ce_gateway_pricing.expressions import Expression

#: The `max_count` of a count that the request gives, if its rule has none.
MAX_EXACT_COUNT = 100_000


def _path(text: str) -> str:
    if not re.fullmatch(r"/[^?#%;*\\\x00-\x1f]*", text) or {".", ".."} & {*text.split("/")}:
        raise ValueError(
            'must be a decoded path such as "/v1/images", with none of ? # % ; * \\ in it; '
            "it covers all that is below it"
        )
    return text


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z-]{1,32}", text):
        raise ValueError('must be an HTTP method, such as "POST"')
    return text.upper()


def _unit(text: str) -> str:
    if not re.fullmatch(r"[^\W\d][\w-]{0,63}", text):
        raise ValueError('must be one word, such as "fixed" or "image"')
    return text


def _compiled(text: str, *allowed: str) -> "Expression":
    from ce_gateway_pricing.expressions import NAMES, Expression

    return Expression(text, allowed or NAMES)


def _count(text: str) -> str:
    if not _compiled(text).keys:
        raise ValueError('counts nothing; for one price a call, use unit = "fixed" and no count')
    return text


def _of_the_request(text: str) -> str:
    """The answer comes too late for it."""
    if not _compiled(text, "request", "upload").keys:
        raise ValueError("must use request or upload")
    return text


_Path = Annotated[str, AfterValidator(_path)]
_OfTheRequest = Annotated[str, AfterValidator(_of_the_request)]


class Rule(Section):
    paths: tuple[_Path, ...] = Field((), max_length=1000)
    """The app's own paths, decoded. Each covers all below it: `/v1/images` covers
    `/v1/images/edit`, but not `/v1/images2`. Any by default."""
    methods: tuple[Annotated[str, AfterValidator(_method)], ...] = ()
    """HTTP methods, where `GET` includes `HEAD`. Any by default."""
    apps: tuple[str, ...] = ()
    """The names of apps. A sidecar's is its `name`. Any by default."""
    when: _OfTheRequest | None = None
    """An expression on `request` and `upload`. The rule applies only if it holds."""
    price: Amount
    """The price in USD, for each one that is counted if there is a `count`. Zero is free."""
    unit: Annotated[str, AnyCase, AfterValidator(_unit)] | None = None
    """Required with a price. An `hour` is charged by the second, and a `fixed` price once for a
    call or a reservation. With `count` it is any word, which names the count in the entry's
    `usage`."""
    count: Annotated[str, AfterValidator(_count)] | None = None
    """A JMESPath expression of up to 2,000 characters. It gives a number, which is rounded up."""
    max_count: int | None = Field(None, ge=1, le=10**15)
    """The most that one call may have. A request that is known to have more gets 400. It is 100,000
    for a count of `request` alone, and otherwise required."""
    asks_for: _OfTheRequest | None = None
    """For a count that the answer gives: how many the request asks for, to check against
    `max_count`. It is `` request.n || `1` `` for `length(response.data)` on an `/images` path."""
    needs_key: bool = False
    """With a price of zero: only for a caller with an API key or a balance token. Others get
    401."""

    @property
    def asked(self) -> Price:
        """With a count, the most that a call can cost."""
        if self.count is not None:
            return Price(self.price * self.most, "fixed")
        return Price.of(decimal_text(self.price, MAX_DIGITS), self.unit or "hour")

    @property
    def most(self) -> int:
        return self.max_count or MAX_EXACT_COUNT

    @property
    def is_exact(self) -> bool:
        """Whether the request alone gives its count."""
        if self.count is None or (count := _compiled(self.count)).uses("upload", "audio_seconds"):
            return False
        return count.keys.keys() <= {"request", "upload"}

    @property
    def is_by_body(self) -> bool:
        return self.count is not None or self.when is not None

    @property
    def is_for_calls(self) -> bool:
        """Otherwise it prices a reservation too."""
        return bool(self.paths or self.methods or self.is_by_body)

    @model_validator(mode="after")
    def _no_list_is_empty(self) -> Self:
        for name in ("paths", "methods", "apps"):
            if name in self.model_fields_set and not getattr(self, name):
                raise ValueError(f"{name} is empty; leave it out to match all")
        return self

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        price = f'price = "{decimal_text(self.price, MAX_DIGITS)}"'
        if self.needs_key and (self.price or self.is_by_body):
            raise ValueError('needs_key goes with price = "0", and with no count or when')
        if self.count is not None:
            self._check_count(price)
        elif self.max_count is not None or self.asks_for is not None:
            raise ValueError("max_count and asks_for need a count")
        elif self.unit is None and self.price:
            raise ValueError(f'{price} needs a unit: "fixed" for each call, or "hour"')
        elif self.unit not in (None, "fixed", "hour"):
            raise ValueError(f'unit = "{self.unit}" needs a count; else it is "fixed" or "hour"')
        return self

    def _check_count(self, price: str) -> None:
        if self.unit in (None, "fixed"):
            raise ValueError(f'{price} needs a unit that names what is counted, such as "image"')
        counts_bytes = _compiled(self.count or "").uses("upload", "bytes")
        if self.max_count is None and (counts_bytes or not self.is_exact):
            raise ValueError("this count needs max_count: the most that one call may have")
        if self.asks_for is not None and self.is_exact:
            raise ValueError("asks_for is for a count that the answer gives")


class PricingSettings(Section):
    """Prices by path, method, app and quantity."""

    rules: tuple[Rule, ...] = Field((), max_length=1000)
    """The first rule that matches a call gives its price."""
    charge_statuses: tuple[Annotated[int, Field(ge=200, le=599)], ...] = ()
    """Errors and redirects that are charged all the same, since your app does real work before it
    gives them."""
    charge_abandoned: bool = False
    """Charge a call whose client left before any answer, if the app had all of its request. Set it
    if your app goes on with the work, and keeps the result for the buyer to fetch."""
    max_upload: Size = written("256MiB")
    """The largest form or file that a rule counts. Past 256 KiB it waits in an unlinked file under
    `TMPDIR`, so keep that off a tmpfs. A form may have 256 fields, with 1 MiB of text in all. 500
    files and 4 GiB may wait at once, and as much again for callers who have not paid yet; others
    get 503. An audio file may take 8,000,000 reads to measure, which is about ten hours of Opus,
    and two are measured at once."""

    @property
    def needs_a_rail(self) -> bool:
        return any(rule.price for rule in self.rules)


class McpSettings(Section):
    """Sells an MCP server's tool calls."""

    path: _Path = "/mcp"
    """The server's Streamable HTTP endpoint."""
    apps: tuple[str, ...] = ()
    """The apps that it applies to. Any by default."""
    tools: dict[Annotated[str, Field(min_length=1, max_length=256)], Amount] = Field(
        min_length=1, max_length=10_000
    )
    """USD for each call of a tool, by its name. `"*"` is any other tool. Without that, others get
    403."""

    @property
    def needs_a_rail(self) -> bool:
        return any(self.tools.values())
