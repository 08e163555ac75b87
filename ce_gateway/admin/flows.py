"""This replica's open and recent requests, over the admin API."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from operator import attrgetter

from aiohttp import web

from ce_gateway.admin.advice import advice_for
from ce_gateway.admin.masking import masked_path, masked_text
from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.money import usd_text
from ce_gateway.payments.accounts import reports
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.records import add_headers, record_of
from ce_gateway.routing import Router, encode_json, json_response, pages
from ce_gateway.routing.listing import LISTING, Listing
from ce_gateway.routing.recent import FlowRecord, Headers
from ce_gateway.runtime.ids import ID_PREFIX, request_id
from ce_gateway.runtime.tasks import until

log = logging.getLogger(__name__)

MAX_FOLLOWERS = 16
MATCHED_AT_ONCE = 500
#: A follower gets at most so many flows in each turn, and is told how many it missed.
TURN_SECONDS, MOST_PER_TURN, QUIET_TURNS = 0.25, 300, 40
_EXACT = ("client", "runner", "payer", "rail", "reason", "method")
#: As a filter's value, it asks for flows that have none.
NONE = "-"
_FILTERS = (*_EXACT, "route", "status", "q")


class FlowRoutes:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway, self._recent = gateway, gateway.proxy.recent
        self._followers = 0
        api.add("GET", "/api/flows", self.list_flows)
        api.add("GET", "/api/flows/stream", self.follow_flows)
        api.add("GET", "/api/flows/{flow_id}", self.show_flow)
        api.add("DELETE", "/api/flows/{flow_id}", self.cut_flow)

    async def list_flows(self, request: web.BaseRequest) -> web.Response:
        """Open ones, then those that have ended, each newest first."""
        pages.require_known(request, *_FILTERS, "state", *LISTING)
        if (state := request.query.get("state", "")) not in ("", "open", "ended"):
            raise pages.bad_query("state must be open or ended")
        still, ended = await self._matching(await self._matcher(request), state)
        if request.query.get("order"):
            listing = Listing(request, self._gateway.payers.name_if_able)
            listing.text = ""  # They have been searched, in their paths as they were sent.
            return json_response(await listing.page("flows", map(_shown, still + ended)))
        # A page ends at a flow and not at a count, since flows keep coming.
        was_open, _, last = request.query.get("next", "o:").partition(":")
        if not re.fullmatch(r"[0-9]{0,18}", last):
            raise pages.bad_query("next must be as the last page gave it")
        below = int(last or 1 << 62)
        limit = pages.limit_of(request)
        if was_open == "o":
            found = [each for each in still if each.serial < below] + ended
        else:
            found = [each for each in ended if each.number < below]
        edge = found[limit - 1] if len(found) > limit else None
        more = edge and (f"e:{edge.number}" if edge.number else f"o:{edge.serial}")
        flows = await self._named(found[:limit])
        return json_response({"flows": flows, "count": len(still) + len(ended), "next": more})

    async def show_flow(self, request: web.BaseRequest, flow_id: str) -> web.Response:
        """Its entries outlast it, so one from another replica or an earlier run has only those."""
        record: FlowRecord | None
        if (exchange := self._recent.open.get(serial := _serial(flow_id))) is not None:
            add_headers(record := _open_record(exchange), exchange)
        else:
            record = next((each for each in self._ended() if each.serial == serial), None)
        entries: list[reports.Row] = []
        if record is None or (record.payer and record.number and not self._gateway.store.fault):
            selection = reports.Selection(request_id=flow_id[:128])
            entries, _ = await reports.entries(self._gateway.store, selection, "all")
            await self._gateway.payers.name(entries)
        if record is None:
            if not entries:
                text = "this replica has no such flow, and the accounts have no entry for it"
                raise Refusal(404, text, reason="unknown_flow")
            return json_response({"id": flow_id, "state": "forgotten", "entries": entries})
        more = {
            "request_headers": _headers(record.request_headers),
            "response_headers": _headers(record.response_headers),
            "entries": entries,
        }
        return json_response((await self._named([record]))[0] | more)

    async def cut_flow(self, request: web.BaseRequest, flow_id: str) -> web.Response:
        if (exchange := self._recent.open.get(_serial(flow_id))) is None:
            raise Refusal(404, "this replica has no such open flow", reason="unknown_flow")
        exchange.interrupt(Refusal(503, "the operator cut this request", reason="operator_cut"))
        log.info("the operator cut flow %s", flow_id)
        await until(lambda: exchange.serial not in self._recent.open, 1)
        return json_response({"id": flow_id, "cut": True})

    async def follow_flows(self, request: web.BaseRequest) -> web.StreamResponse:
        """Each follower reads the same ring at its own pace, so a slow one has no queue."""
        pages.require_known(request, *_FILTERS)
        admits = await self._matcher(request)
        recent = self._recent
        if self._followers >= MAX_FOLLOWERS:
            raise Refusal(503, f"there are {MAX_FOLLOWERS} followers already", reason="busy")
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
        response = web.StreamResponse(headers=headers)
        seen = recent.count
        quiet = QUIET_TURNS
        self._followers += 1
        try:
            await response.prepare(request)
            while True:
                new = list(islice(reversed(recent.ended), recent.count - seen))
                wanted = list(filter(admits, new))
                missed = recent.count - seen - len(new) + len(wanted[MOST_PER_TURN:])
                events = [b"event: missed\ndata: %d\n\n" % missed] if missed else []
                seen, quiet = recent.count, quiet + 1
                for each in reversed(await self._named(wanted[:MOST_PER_TURN])):
                    events.append(b"data: %s\n\n" % encode_json(each))
                if events or quiet >= QUIET_TURNS:
                    await response.write(b"".join(events) or b":\n\n")
                    quiet = 0
                await asyncio.sleep(TURN_SECONDS)
        finally:
            self._followers -= 1

    async def _matcher(self, request: web.BaseRequest) -> Callable[[FlowRecord], bool]:
        payer = await self._gateway.payers.find(request.query.get("payer", ""))
        named = ""
        with suppress(Refusal):  # A search need not be a payer's name.
            named = await self._gateway.payers.find(request.query.get("q", ""))
        return _matcher({**request.query, "payer": payer}, named)

    async def _named(self, records: list[FlowRecord]) -> list[dict[str, object]]:
        rows = list(map(_shown, records))
        await self._gateway.payers.name_if_able(rows)
        return rows

    async def _matching(
        self, admits: Callable[[FlowRecord], bool], state: str
    ) -> tuple[list[FlowRecord], list[FlowRecord]]:
        """The open ones and those that have ended, each newest first, as they were at the call."""
        opened = list(self._recent.open.values()) * (state != "ended")
        every = self._ended() * (state != "open")
        still, ended = list[FlowRecord](), list[FlowRecord]()
        for count, exchange in enumerate(reversed(opened), 1):
            if not count % MATCHED_AT_ONCE:
                await asyncio.sleep(0)
            if admits(record := _open_record(exchange)):
                still.append(record)
        for start in range(0, len(every), MATCHED_AT_ONCE):
            ended += filter(admits, every[start : start + MATCHED_AT_ONCE])
            await asyncio.sleep(0)
        return still, ended

    def _ended(self) -> list[FlowRecord]:
        recent = self._recent
        oldest = recent.ended[0].number if recent.ended else 0
        kept = (each for cause in recent.causes.values() for each in cause.flows)
        older = sorted((each for each in kept if each.number < oldest), key=attrgetter("number"))
        return [*older, *recent.ended][::-1]


def _open_record(exchange: Exchange) -> FlowRecord:
    record = record_of(exchange, exchange.client.status)
    record.waited += exchange.waiting_since and record.ended - exchange.waiting_since
    return record


def _serial(flow_id: str) -> int:
    return int(flow_id[len(ID_PREFIX) :]) if re.fullmatch(ID_PREFIX + "[0-9]{1,18}", flow_id) else 0


def _matcher(query: dict[str, str], named: str) -> Callable[[FlowRecord], bool]:
    given = {name: text.strip().lower() for name, text in query.items() if text.strip()}
    exact = [(name, given[name] * (given[name] != NONE)) for name in _EXACT if name in given]
    exact += [("operation", given["route"])] if "route" in given else []
    status, text = given.get("status", ""), given.get("q", "")
    if not re.fullmatch(r"|failed|[1-5](xx|[0-9]{2})", status):
        raise pages.bad_query('status must be like 404 or 5xx, or be "failed"')
    digits = "" if status == "failed" else status.rstrip("x")

    def admits(flow: FlowRecord) -> bool:
        if status and not (str(flow.status).startswith(digits) if digits else flow.failed):
            return False
        if exact and any((getattr(flow, name) or "").lower() != value for name, value in exact):
            return False
        words = (flow.prefix + flow.path, flow.client, flow.runner, flow.payer, flow.reason)
        if not text or flow.payer == named:
            return True
        return text == request_id(flow.serial) or text in _joined(words)

    return admits


def _joined(words: tuple[str | None, ...]) -> str:
    return "\n".join(filter(None, words)).lower()


def _shown(flow: FlowRecord) -> dict[str, object]:
    began = datetime.fromtimestamp(time.time() - time.perf_counter() + flow.began, UTC)
    advice = advice_for(flow) if flow.failed else None
    # A known payer's call that was refused has no entry.
    charge = 0 if flow.charge_usd is None and flow.payer and flow.failed else flow.charge_usd
    return {
        "id": request_id(flow.serial),
        "state": "ended" if flow.number else "open",
        "time": began.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "client": flow.client,
        "route": flow.operation,
        "runner": flow.runner,
        "protocol": flow.protocol,
        "method": flow.method,
        "path": masked_path(flow.path, flow.operation.startswith("trickle")),
        "prefix": masked_path(flow.prefix, False),
        "status": flow.status or None,
        "failed": flow.failed,
        "reason": flow.reason and masked_text(flow.reason),
        "message": flow.message and masked_text(flow.message),
        "fault": advice and advice.fault,
        "advice": advice and advice.text,
        "wait_ms": _ms(flow.waited),
        "tries": len(flow.tries) + bool(flow.asked_at),
        "failovers": [{"runner": runner, "reason": reason} for runner, reason in flow.tries],
        "headers_ms": _ms(flow.headers_at - flow.began) if flow.headers_at else None,
        "duration_ms": _ms(flow.ended - flow.began),
        "plugins_ms": {name: _ms(each) for name, each in (flow.plugin_seconds or {}).items()},
        "bytes_in": flow.received,
        "bytes_out": flow.sent,
        "rail": flow.rail,
        "payer": flow.payer,
        "charge_usd": None if charge is None else usd_text(charge),
    }


def _headers(headers: Headers | None) -> list[list[str]] | None:
    return None if headers is None else [[name, masked_text(value)] for name, value in headers]


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
