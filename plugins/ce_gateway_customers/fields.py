"""Reads what operators and buyers type. Each function raises the 400 that names the field."""

import re
import time
import unicodedata
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway, known_apps
from ce_gateway.money import exact
from ce_gateway.settings import suggestion
from ce_gateway_customers.records import ID_PREFIX, folded

T = TypeVar("T")
MAX_LABEL = 200
_KINDS = {"int": "a whole number", "str": "text", "array": "a list", "object": "an object"}
#: Invisible, but Persian, Indic scripts and emoji are spelt with them.
_JOINERS = "\u200c\u200d"
_LAST_EXPIRY = datetime(2999, 12, 31, tzinfo=UTC).timestamp()


def bad(text: str) -> Refusal:
    return Refusal(400, text, reason="bad_field")


def checked(body: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(body, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad(_in_words(str(error))) from None


def _in_words(fault: str) -> str:
    """msgspec's message, as a sentence that starts with its field."""
    found = re.fullmatch(r"Expected `(\w+)[^`]*`(.*?)(?:, got `\w+`)? - at `\$\.(.+)`", fault)
    if found is None:
        return fault.replace("Object ", "the body ").replace("`$.", "`")
    bound = found[2].replace(">=", "at least").replace("<=", "at most")
    return f"{found[3]} must be {_KINDS.get(found[1], found[1])}{',' * bool(bound)}{bound}"


def label(text: str, field: str) -> str:
    """One line of text that can be seen, without the spaces around it."""
    if not (text := text.strip()).strip(_JOINERS):
        raise bad(f"{field} must have some text in it")
    if len(text) > MAX_LABEL:
        raise bad(f"{field} must have at most {MAX_LABEL} characters")
    for each in text:
        if not (each.isprintable() or each in _JOINERS or unicodedata.category(each) == "Zs"):
            raise bad(f"{field} must be one line of text, without the character U+{ord(each):04X}")
    return text


def customer_name(text: str) -> str:
    if (name := label(text, "name")) in (".", "..") or folded(name).startswith(ID_PREFIX):
        raise bad(f'name must not be "." or "..", or start with "{ID_PREFIX}"')
    return name


def discount(percent: object) -> int:
    """In hundredths of a percent."""
    try:
        hundredths = exact(percent) * 100
    except ValueError:
        hundredths = None
    if hundredths is None or hundredths.denominator != 1 or hundredths >= 10_000:
        raise bad("discount_percent must be from 0 to 99.99, with at most two decimals")
    return int(hundredths)


def expiry(given: str | int) -> int:
    """Unix time, from that or from ISO 8601. A day alone lasts to its end, and the zone is UTC."""
    try:
        if isinstance(given, str) and not (given := given.strip()).isdecimal():
            moment = datetime.fromisoformat(given) + timedelta(days=len(given) <= 10)
            given = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        if time.time() < int(given) < _LAST_EXPIRY:
            return int(given)
    except (ValueError, OverflowError):
        pass
    raise bad('expires must be a day or time to come, such as "2031-03-31" or "2031-03-31T12:00Z"')


def apps(gateway: Gateway, given: Iterable[str]) -> tuple[str, ...]:
    known, may_be_others = known_apps(gateway.config)
    return _as_sold("app", given, known, may_be_others)


async def models(gateway: Gateway, given: Iterable[str]) -> tuple[str, ...]:
    """With none declared, a plugin may be naming models as it likes."""
    declared = await gateway.hooks.declare_models.each(config=gateway.config)
    known = {name for names in declared for name in names or ()}
    return _as_sold("model", given, known, may_be_others=not known)


def _as_sold(
    noun: str, given: Iterable[str], known: Collection[str], may_be_others: bool
) -> tuple[str, ...]:
    """The seller's own spellings, since a key that is limited to any other would buy nothing."""

    def loose(name: str) -> str:
        return folded(name).removesuffix(":latest")  # To Ollama, no tag is the tag "latest".

    def spelt(name: str) -> str:
        alike = [name] if name in known else [each for each in known if loose(each) == loose(name)]
        if len(alike) == 1:
            return alike[0]
        if alike or not may_be_others:
            raise bad(f'{noun}s: there is no {noun} "{name}"{suggestion(name, alike or known)}')
        return name

    return tuple(dict.fromkeys(spelt(name.strip()) for name in given))
