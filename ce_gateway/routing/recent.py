"""What is remembered of requests that have ended. No body is, nor any header's secret."""

import re
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import msgspec
from multidict import MultiMapping

from ce_gateway.errors import Refusal

KEPT, MAX_CAUSES, KEPT_OF_A_CAUSE = 4096, 1024, 32
COUNTED_MINUTES = 15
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
    #: What came before `path` in the client's own address, such as the route of a runner.
    prefix: str = ""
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


class Cause:
    """The failures with one reason, status and runner: the newest, and a true count of all."""

    def __init__(self) -> None:
        self.flows = deque[FlowRecord](maxlen=KEPT_OF_A_CAUSE)
        self._minutes = deque[list[int]](maxlen=COUNTED_MINUTES + 1)

    def add(self, record: FlowRecord) -> None:
        self.flows.append(record)
        minute = int(record.ended // 60)
        if not self._minutes or self._minutes[-1][0] != minute:
            self._minutes.append([minute, 0])
        self._minutes[-1][1] += 1

    def count(self, now: float) -> int:
        """In this minute, and in the `COUNTED_MINUTES` before it."""
        return sum(count for at, count in self._minutes if at >= now // 60 - COUNTED_MINUTES)


class Recent:
    """Each cause of failure keeps its own flows too, so that no flood pushes them out."""

    def __init__(self) -> None:
        #: The data path's open flows, by serial number.
        self.open: dict[int, Any] = {}
        self.ended = deque[FlowRecord](maxlen=KEPT)
        #: By reason, status and runner. The one that was seen last is at the end.
        self.causes = OrderedDict[tuple[str | None, int, str | None], Cause]()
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
        key = record.reason, record.status, record.runner
        self.causes[key] = cause = self.causes.pop(key, None) or Cause()
        cause.add(record)
        if len(self.causes) > MAX_CAUSES:
            self.causes.popitem(last=False)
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
