"""This replica's last hour of traffic, and what has been failing."""

import time
from collections import deque
from typing import Any

from aiohttp import web

from ce_gateway.admin.masking import masked_text
from ce_gateway.gateway import Gateway
from ce_gateway.routing import Router, json_response
from ce_gateway.runtime.ids import request_id

STEP, STEPS = 5, 720
FAILING_SECONDS, MOST_CAUSES = 900, 10


class Traffic:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway = gateway
        self._recent = gateway.proxy.recent
        self._steps = deque[list[int]](maxlen=STEPS)
        self._totals = (0, 0, 0)
        api.add("GET", "/api/traffic", self.traffic)
        gateway.every(STEP, self._note, delay=True)

    async def traffic(self, request: web.BaseRequest) -> web.Response:
        causes: dict[tuple[str | None, int, str | None], dict[str, Any]] = {}
        since = time.perf_counter() - FAILING_SECONDS
        for flow in reversed(self._recent.failures):
            if flow.ended > since:
                key = flow.reason, flow.status, flow.runner
                if key not in causes:
                    causes[key] = {
                        "reason": flow.reason and masked_text(flow.reason),
                        "status": flow.status,
                        "runner": flow.runner,
                        "message": flow.message and masked_text(flow.message),
                        "latest": request_id(flow.serial),
                        "count": 0,
                    }
                causes[key]["count"] += 1
        gravest = sorted(causes.values(), key=lambda each: (each["status"] < 500, -each["count"]))
        return json_response(
            {
                "step": STEP,
                "columns": ["time", "requests", "refused", "errors"],
                "steps": list(self._steps),
                "open": len(self._recent.open),
                "failures": gravest[:MOST_CAUSES],
                "faults": {name: text for name, text in self._gateway.faults().items() if text},
                "has_replicas": self._gateway.store.shared,
            }
        )

    async def _note(self) -> None:
        recent, before = self._recent, self._totals
        self._totals = recent.count, recent.refusals, recent.errors
        self._steps.append([int(time.time()), *map(int.__sub__, self._totals, before)])
