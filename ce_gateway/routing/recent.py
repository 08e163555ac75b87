"""What is remembered of requests that have ended. No body is, nor any header's secret."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec
from multidict import MultiMapping

from ce_gateway.errors import Refusal

KEPT, FAILURES_KEPT = 4096, 1024
MAX_TEXT, MAX_HEADERS = 300, 40
#: Copying headers costs a tenth of a request, so only so many a second get that.
DETAILED_A_SECOND = 20
#: So many flows a second have all their hooks timed.
TIMED_A_SECOND = 500
MASK = "•••"
#: Any other header may be some app's credential.
_SHOWN = re.compile(
    "accept(-encoding|-language)?|content-(encoding|length|type)|x-forwarded-(for|proto)"
    "|cache-control|connection|date|gateway-(refusal|balance|hold)|grpc-status|host|origin|range"
    "|retry-after|server|te|transfer-encoding|upgrade|user-agent|vary|x-request-id",
    re.IGNORECASE,
).fullmatch
Headers = tuple[tuple[str, str], ...]


class FlowRecord(msgspec.Struct, gc=False):
    """A flow, open or ended. Times are by `perf_counter`.

    `path` is as it was sent, so mask it before it is shown.
    """

    #: Its place among all that have ended, from 1.
    number: int
    serial: int
    operation: str
    method: str
    path: str
    client: str
    status: int
    began: float
    ended: float
    asked_at: float = 0.0
    headers_at: float = 0.0
    protocol: str = "http"
    received: int = 0
    sent: int = 0
    plugin_seconds: Mapping[str, float] | None = None
    runner: str | None = None
    rail: str | None = None
    payer: str | None = None
    charge_usd: int | None = None
    waited: float = 0.0
    tries: tuple[tuple[str, str], ...] = ()
    reason: str | None = None
    message: str | None = None
    request_headers: Headers | None = None
    response_headers: Headers | None = None

    @property
    def failed(self) -> bool:
        """Being asked to pay is no failure, and nor is leaving."""
        is_normal = self.reason in ("payment_required", "client_left")
        return not is_normal and (self.status >= 400 or self.reason is not None)

    def refused(self, refusal: Refusal) -> None:
        self.reason, self.message = refusal.reason[:MAX_TEXT], refusal.message[:MAX_TEXT]


class Recent:
    """Failures are kept apart too, so that a flood of good requests does not push them out."""

    def __init__(self) -> None:
        #: The data path's open flows, by serial number.
        self.open: dict[int, Any] = {}
        self.ended = deque[FlowRecord](maxlen=KEPT)
        self.failures = deque[FlowRecord](maxlen=FAILURES_KEPT)
        self.count = self.refusals = self.errors = 0
        #: How many more may keep their headers, this second.
        self.details = self.failure_details = 0
        self.timed_until = TIMED_A_SECOND

    async def renew_allowance(self) -> None:
        self.details = self.failure_details = DETAILED_A_SECOND
        self.timed_until = self.count + TIMED_A_SECOND

    def add(self, record: FlowRecord) -> bool:
        """Says whether its headers should be kept."""
        self.count += 1
        self.ended.append(record)
        if (record.status < 400 and record.reason is None) or not record.failed:
            self.details -= 1
            return self.details >= 0
        self.failures.append(record)
        is_refusal = 400 <= record.status < 500
        self.refusals += is_refusal
        self.errors += not is_refusal
        self.failure_details -= 1
        return self.failure_details >= 0


def masked_headers(headers: MultiMapping[str]) -> Headers:
    return tuple(
        (name[:64], value[:128] if _SHOWN(name) else MASK)
        for name, value in list(headers.items())[:MAX_HEADERS]
    )
