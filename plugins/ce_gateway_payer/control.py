"""Small JSON requests to orchestrators, signers and discovery. No redirect is followed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from ce_gateway import Refusal
from ce_gateway.routing import parse_json, read_answer

MAX_ANSWER = 1 << 20
# What an orchestrator says when a request got no further than itself. `reason` will not do: a
# forgotten session has none, and an app's own 404 may well have one.
_RUNNER_DOWN = ("the runner is unknown", "the runner is not ready", "the app cannot be reached")
_SESSION_OVER = ("the session has ended: ", "the session is unknown", "the proxy is unknown")


class NoAnswer(Refusal):
    """`sent` says whether the request may have arrived all the same."""

    def __init__(self, text: str, sent: bool) -> None:
        super().__init__(502, text, reason="no_answer")
        self.sent = sent


class Answer(NamedTuple):
    status: int
    body: bytes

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
        error = self.fields.get("error")
        error = error.get("message") if isinstance(error, dict) else error
        return error[:500] if isinstance(error, str) else f"status {self.status}"

    @property
    def runner_down(self) -> bool:
        return self.error.startswith(_RUNNER_DOWN)

    @property
    def session_over(self) -> bool:
        return self.error.startswith(_SESSION_OVER)


def origin(url: str) -> str:
    return str(URL(url).origin()).lower()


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
                return Answer(response.status, await read_answer(response, limit))
            except ValueError:
                raise NoAnswer(
                    f"{origin(url)} answered with over {limit} bytes", sent=True
                ) from None
    except aiohttp.ClientConnectorError as error:
        raise NoAnswer(f"cannot reach {origin(url)}: {error.strerror}", sent=False) from None
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise NoAnswer(f"{origin(url)} did not answer: {type(error).__name__}", sent=True) from None
