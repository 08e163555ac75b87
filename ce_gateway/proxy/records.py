"""Each flow is observed once, as a record. The console, the access log and metrics read it."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from operator import attrgetter, sub
from time import perf_counter
from typing import Any, Protocol

from ce_gateway.errors import REFUSAL
from ce_gateway.metrics import Buckets, Metrics, Series
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.routing.recent import MAX_TEXT, FlowRecord, Recent, masked_headers

#: Records wait to be counted until this many are alike, or for a second, or for a scrape.
FOLD_AT = 1024
_began, _ended = attrgetter("began"), attrgetter("ended")


class Tally(Protocol):
    """The series that count flows beside those of their route, such as a runner's."""

    def fold(
        self, protocol: str, result: Hashable, records: list[FlowRecord], durations: Buckets
    ) -> None: ...

    def of_open(self, protocol: str) -> tuple[Series, Series, Series]:
        """Those of calls in flight, of bytes in and of bytes out."""


class Recorder:
    """Counting many like records at once costs far less than a dozen updates for each."""

    def __init__(self, recent: Recent, metrics: Metrics) -> None:
        self._recent = recent
        self._waiting = defaultdict[tuple[Any, ...], list[FlowRecord]](list)
        #: What the last scrape added to series for flows that were still open.
        self._provisional = Counter[Series]()
        metrics.on_scrape(self._refresh)

    def add(self, flow: Exchange, method: str) -> None:
        """The flow has ended. `method` is the client's own."""
        recent, operation = self._recent, flow.operation
        status = flow.client.status or (flow.error.status if flow.error else 500)
        record = record_of(flow, status, recent.count + 1)
        if status >= 400 or flow.error is not None:
            _add_cause(record, flow)
        if recent.add(record):
            add_headers(record, flow)
        if operation.is_logged:
            operation.log(record)
        alike = self._waiting[operation, method, status, flow.tally, flow.protocol, flow.result]
        alike.append(record)
        if len(alike) >= FOLD_AT:
            self.fold()

    def fold(self) -> None:
        waiting = self._waiting
        self._waiting = defaultdict(list)
        for (operation, method, status, tally, protocol, result), records in waiting.items():
            durations = Buckets.of(map(sub, map(_ended, records), map(_began, records)))
            operation.count(method, status).value += len(records)
            operation.duration.add(durations)
            if tally is not None:
                tally.fold(protocol, result, records, durations)

    def _refresh(self) -> None:
        self.fold()
        current = Counter[Series]()
        for flow in self._recent.open.values():
            current[flow.operation.in_flight] += 1
            if flow.tally is not None:
                in_flight, received, sent = flow.tally.of_open(flow.protocol)
                current[in_flight] += 1
                current[received] += flow.uploaded
                current[sent] += flow.client.carried
        for series in current.keys() | self._provisional.keys():
            series.value += current[series] - self._provisional[series]
        self._provisional = current


def record_of(flow: Exchange, status: int, number: int = 0) -> FlowRecord:
    """With no `number`, the flow is still open."""
    client, runner = flow.client, flow.runner
    return FlowRecord(
        number,
        flow.serial,
        flow.operation.name,
        client.method,
        flow.request.path[:MAX_TEXT],
        flow.client_ip,
        status,
        flow.began,
        perf_counter(),
        flow.asked_at,
        flow.headers_at,
        flow.protocol,
        flow.uploaded,
        client.carried,
        flow.plugin_seconds or None,
        None if runner is None else runner.id,
        flow.rail,
        flow.payer,
        None if flow.entry is None else flow.entry.usd,
        flow.waited,
        flow.tries,
        flow.prefix,
    )


def add_headers(record: FlowRecord, flow: Exchange) -> None:
    record.request_headers = masked_headers(flow.client.headers)
    if flow.response is not None:
        record.response_headers = masked_headers(flow.response.headers)


def _add_cause(record: FlowRecord, flow: Exchange) -> None:
    if flow.error is not None:
        record.refused(flow.error)
    elif flow.response is not None:
        record.reason = flow.response.headers.get(REFUSAL, "")[:MAX_TEXT] or "app_error"
        if record.reason == "app_error":
            record.message = f"the app answered {record.status}"
