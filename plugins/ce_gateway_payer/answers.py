"""The answers of sellers, signers and discovery, and small requests that follow no redirect."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from ce_gateway import Refusal
from ce_gateway.money import exact
from ce_gateway.routing import parse_json, read_answer

MAX_ANSWER = 1 << 20
REFUSAL = "Gateway-Refusal"
#: Where a gateway with an app at its root has its own routes.
API_BASE = "/_ce"
TOKEN, MANIFEST = "Gateway-Balance-Token", "Gateway-Manifest"
BALANCE, HOLD, SECONDS_LEFT = "Gateway-Balance", "Gateway-Hold", "Gateway-Seconds-Left"
RETRY_SECONDS = 0.5
# The reasons for which a request got no further than the orchestrator.
_RUNNER_DOWN = ("unknown_runner", "runner_down", "upstream_unreachable")
# The reasons for which a full seller turns a request away with a 429, before it takes any proof.
_QUEUE_REFUSED = ("queue_full", "queue_timeout")
_SESSION_OVER = ("session_ended", "unknown_session", "unknown_proxy")


class NoAnswer(Refusal):
    """A request that got no whole answer.

    `sent` says whether the request may have arrived all the same.
    """

    def __init__(self, text: str, sent: bool) -> None:
        super().__init__(502, text, reason="no_answer")
        self.sent = sent


class Answer(NamedTuple):
    """A response, with as much of its body as has been read."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def refusal(self) -> str:
        """A gateway's reason. Empty for an app's answer, and for any of an older seller's."""
        return self.headers.get(REFUSAL, "")

    def number(self, header: str) -> int | None:
        text = self.headers.get(header, "")
        return int(text) if text.isascii() and text.isdecimal() and len(text) < 80 else None

    @property
    def json(self) -> Any:
        try:
            return parse_json(self.body)
        except Refusal:
            return None

    @property
    def fields(self) -> dict[str, Any]:
        return value if isinstance(value := self.json, dict) else {}

    @property
    def error(self) -> str:
        """For people to read."""
        error = self.fields.get("error")
        error = error.get("message") if isinstance(error, dict) else error
        return error[:1000] if isinstance(error, str) else f"status {self.status}"

    def full_price(self, rail: str) -> int:
        """The whole price, if this challenge has taken our balance off it. Otherwise zero."""
        with suppress(ValueError, LookupError, TypeError):
            return int(exact(self.fields["full_prices"][rail]))
        return 0

    @property
    def runner_down(self) -> bool:
        return self.refusal in _RUNNER_DOWN

    @property
    def has_no_room(self) -> bool:
        """Whether a gateway says that it cannot serve the request now."""
        return self.refusal in _QUEUE_REFUSED or (self.status == 503 and bool(self.refusal))

    @property
    def is_stale(self) -> bool:
        """Whether the offer has changed since the challenge, so that nothing was taken."""
        return self.refusal == "stale_manifest"

    @property
    def session_over(self) -> bool:
        return self.refusal in _SESSION_OVER


def origin(url: str) -> str:
    return str(URL(url).origin()).lower()


def base_of(url: str) -> str:
    """The orchestrator's base path, from one of its URLs for a runner or a session."""
    return url.rpartition("/apps/")[0] or url


def apis_of(url: str, origin: str) -> list[str]:
    """Where the API may be, of the gateway that has a runner at `url`."""
    if (base := base_of(url)) != url:
        return [base]
    return list(dict.fromkeys([url + API_BASE, origin + API_BASE, url]))


async def call(
    http: aiohttp.ClientSession,
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    json: object = None,
    seconds: float = 5,
    limit: int = MAX_ANSWER,
) -> Answer:
    try:
        async with http.request(
            method,
            URL(url, encoded=True),
            headers=headers,
            json=json,
            allow_redirects=False,
            # aiohttp would round a timeout of this length up to a whole second.
            timeout=aiohttp.ClientTimeout(total=seconds, ceil_threshold=seconds + 1),
        ) as response:
            try:
                return Answer(response.status, response.headers, await read_answer(response, limit))
            except ValueError:
                raise NoAnswer(
                    f"{origin(url)} answered with over {limit} bytes", sent=True
                ) from None
    except aiohttp.ClientConnectorError as error:
        raise NoAnswer(f"cannot reach {origin(url)}: {error.strerror}", sent=False) from None
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise NoAnswer(f"{origin(url)} did not answer: {type(error).__name__}", sent=True) from None
