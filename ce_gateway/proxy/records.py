"""An exchange, as the list of flows has it."""

from ce_gateway.errors import REFUSAL
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.routing.recent import MAX_TEXT, FlowRecord, masked_headers


def record_of(exchange: Exchange, status: int, ended: float, number: int = 0) -> FlowRecord:
    flow, client = exchange.flow, exchange.client
    record = FlowRecord(
        number,
        flow.serial,
        exchange.operation,
        client.method,
        flow.request.path[:MAX_TEXT],
        flow.client_ip,
        status,
        exchange.began,
        ended,
        exchange.headers_at,
        exchange.protocol,
        exchange.uploaded,
        client.carried,
        flow.plugin_seconds,
        flow.runner.id if flow.runner else None,
    )
    if flow.session and (payer := flow.session.payer):
        record.rail, record.payer, record.charge_usd = flow.session.rail, payer, flow.charge_usd
    return record


def add_cause(record: FlowRecord, exchange: Exchange) -> None:
    flow = exchange.flow
    if flow.error is not None:
        record.refused(flow.error)
    elif record.status >= 400 and flow.response is not None:
        record.reason = flow.response.headers.get(REFUSAL, "")[:MAX_TEXT] or None


def add_headers(record: FlowRecord, exchange: Exchange) -> None:
    record.request_headers = masked_headers(exchange.client.headers)
    if (response := exchange.flow.response) is not None:
        record.response_headers = masked_headers(response.headers)
