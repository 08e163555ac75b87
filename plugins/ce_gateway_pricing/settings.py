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
    methods: tuple[Annotated[str, AfterValidator(_method)], ...] = ()
    apps: tuple[str, ...] = ()
    when: _OfTheRequest | None = None
    price: Amount
    unit: Annotated[str, AnyCase, AfterValidator(_unit)] | None = None
    count: Annotated[str, AfterValidator(_count)] | None = None
    max_count: int | None = Field(None, ge=1, le=10**15)
    asks_for: _OfTheRequest | None = None
    needs_key: bool = False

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
    rules: tuple[Rule, ...] = Field((), max_length=1000)
    charge_statuses: tuple[Annotated[int, Field(ge=200, le=599)], ...] = ()
    charge_abandoned: bool = False
    max_upload: Size = written("256MiB")

    @property
    def needs_a_rail(self) -> bool:
        return any(rule.price for rule in self.rules)


class McpSettings(Section):
    path: _Path = "/mcp"
    apps: tuple[str, ...] = ()
    tools: dict[Annotated[str, Field(min_length=1, max_length=256)], Amount] = Field(
        min_length=1, max_length=10_000
    )

    @property
    def needs_a_rail(self) -> bool:
        return any(self.tools.values())
