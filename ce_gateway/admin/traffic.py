"""This replica's last hour of traffic, and what has been failing."""

import time
from collections import deque
from collections.abc import Callable

from aiohttp import web

from ce_gateway.admin.advice import OF_OUTAGES, advice_for
from ce_gateway.admin.masking import masked_text
from ce_gateway.gateway import Gateway
from ce_gateway.routing import Router, json_response
from ce_gateway.routing.recent import FlowRecord
from ce_gateway.runtime.ids import request_id

STEP_SECONDS, KEPT_STEPS = 5, 720
MOST_CAUSES = 100


class TrafficRoutes:
    def __init__(
        self, gateway: Gateway, failing: Callable[[], dict[str, str]], api: Router
    ) -> None:
        self._gateway, self._recent = gateway, gateway.proxy.recent
        self._failing = failing
        self._steps = deque[list[int]](maxlen=KEPT_STEPS)
        self._totals = (0, 0, 0)
        api.add("GET", "/api/traffic", self.traffic)

    async def traffic(self, request: web.BaseRequest) -> web.Response:
        now = time.perf_counter()
        counted = ((cause.flows[-1], cause.count(now)) for cause in self._recent.causes.values())
        causes = [(flow, count, self._is_over(flow)) for flow, count in counted if count]
        causes.sort(key=lambda each: (each[2], 400 <= each[0].status < 500, -each[1]))
        return json_response(
            {
                "step": STEP_SECONDS,
                "columns": ["time", "requests", "refused", "errors"],
                "steps": list(self._steps),
                "open": len(self._recent.open),
                "failures": [_shown(*each, now) for each in causes[:MOST_CAUSES]],
                "cause_count": len(causes),
                "faults": self._failing(),
                "has_replicas": self._gateway.store.shared,
            }
        )

    def _is_over(self, latest: FlowRecord) -> bool:
        """Only where the present state shows it."""
        if latest.reason == "store_unavailable":
            return self._gateway.store.fault is None
        return latest.reason in OF_OUTAGES and self._gateway.is_up(latest.runner or "")

    async def note_step(self) -> None:
        recent, before = self._recent, self._totals
        self._totals = recent.count, recent.refusals, recent.errors
        self._steps.append([int(time.time()), *map(int.__sub__, self._totals, before)])


def _shown(latest: FlowRecord, count: int, is_over: bool, now: float) -> dict[str, object]:
    advice = advice_for(latest)
    return {
        "reason": latest.reason and masked_text(latest.reason),
        "status": latest.status,
        "runner": latest.runner,
        "message": latest.message and masked_text(latest.message),
        "latest": request_id(latest.serial),
        "count": count,
        "seconds_ago": round(now - latest.ended),
        "over": is_over,
        "fault": advice.fault,
        "advice": "Nothing: it works again." if is_over else advice.text,
    }
