"""An exchange, as the list of flows has it."""

from ce_gateway.errors import REFUSAL
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.routing.recent import MAX_TEXT, Ended, masked_headers


def record_of(exchange: Exchange, status: int, ended: float) -> Ended:
    flow = exchange.flow
    record = Ended(
        flow.serial,
        exchange.operation,
        exchange.client.method,
        flow.request.path[:MAX_TEXT],
        flow.client_ip,
        status,
        exchange.began,
        ended,
        exchange.headers_at,
        exchange.protocol,
        exchange.uploaded,
        exchange.client.carried,
        flow.plugin_seconds or None,
        None if flow.runner is None else flow.runner.id,
    )
    if flow.session is not None and (payer := flow.session.payer) is not None:
        record.rail, record.payer, record.charge_usd = flow.session.rail, payer, flow.charge_usd
    if flow.error is not None:
        record.refused(flow.error)
    elif status >= 400 and flow.response is not None:
        record.reason = flow.response.headers.get(REFUSAL, "")[:MAX_TEXT] or None
    return record


def add_headers(record: Ended, exchange: Exchange) -> None:
    record.request_headers = masked_headers(exchange.client.headers)
    if (response := exchange.flow.response) is not None:
        record.response_headers = masked_headers(response.headers)
