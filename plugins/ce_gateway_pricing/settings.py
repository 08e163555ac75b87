"""The `[pricing]` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ce_gateway import Price
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.settings import Amount, AnyCase, Section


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


class Rule(Section):
    paths: tuple[Annotated[str, AfterValidator(_path)], ...] = Field((), max_length=1000)
    methods: tuple[Annotated[str, AfterValidator(_method)], ...] = ()
    apps: tuple[str, ...] = ()
    price: Amount
    unit: Annotated[Literal["hour", "fixed"], AnyCase] = "hour"

    @property
    def asked(self) -> Price:
        return Price.of(decimal_text(self.price, MAX_DIGITS), self.unit)

    @property
    def is_for_calls(self) -> bool:
        """Otherwise it prices a reservation too."""
        return bool(self.paths or self.methods)

    @model_validator(mode="after")
    def _no_list_is_empty(self) -> Self:
        for name in ("paths", "methods", "apps"):
            if name in self.model_fields_set and not getattr(self, name):
                raise ValueError(f"{name} is empty; leave it out to match all")
        return self


class PricingSettings(Section):
    rules: tuple[Rule, ...] = Field((), max_length=1000)
    charge_statuses: tuple[Annotated[int, Field(ge=200, le=599)], ...] = ()
    charge_abandoned: bool = False

    @property
    def has_a_price(self) -> bool:
        return any(rule.price for rule in self.rules)
