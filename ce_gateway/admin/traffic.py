"""This replica's last hour of traffic, and what has been failing."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from aiohttp import web

from ce_gateway.admin.masking import masked_text
from ce_gateway.routing import Router, json_response
from ce_gateway.routing.recent import Recent
from ce_gateway.runtime.ids import request_id

STEP_SECONDS, KEPT_STEPS = 5, 720
FAILING_SECONDS, MOST_CAUSES = 900, 10


class TrafficRoutes:
    def __init__(
        self, recent: Recent, failing: Callable[[], dict[str, str]], has_replicas: bool, api: Router
    ) -> None:
        self._recent = recent
        self._failing = failing
        self._has_replicas = has_replicas
        self._steps = deque[list[int]](maxlen=KEPT_STEPS)
        self._totals = (0, 0, 0)
        api.add("GET", "/api/traffic", self.traffic)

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
                "step": STEP_SECONDS,
                "columns": ["time", "requests", "refused", "errors"],
                "steps": list(self._steps),
                "open": len(self._recent.open),
                "failures": gravest[:MOST_CAUSES],
                "faults": self._failing(),
                "has_replicas": self._has_replicas,
            }
        )

    async def note_step(self) -> None:
        recent, before = self._recent, self._totals
        self._totals = recent.count, recent.refusals, recent.errors
        self._steps.append([int(time.time()), *map(int.__sub__, self._totals, before)])
