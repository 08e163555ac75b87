"""Allow each client address a burst of 10 requests, and then two a second."""

import math
import time
from collections import OrderedDict

from ce_gateway import Flow, Response, hookimpl

PER_SECOND = 2
BURST = 10
MAX_CLIENTS = 100_000

# For each client, the moment at which its allowance is whole again.
rested_at: OrderedDict[str, float] = OrderedDict()


@hookimpl
def requestheaders(flow: Flow) -> None:
    if flow.kind in ("trickle", "relay"):
        return
    now = time.monotonic()
    rested = max(rested_at.pop(flow.client_ip, now), now)
    wait = rested - now - (BURST - 1) / PER_SECOND
    if wait > 0:
        flow.response = Response.make(429, "slow down\n", {"Retry-After": str(math.ceil(wait))})
    else:
        rested += 1 / PER_SECOND
    rested_at[flow.client_ip] = rested
    if len(rested_at) > MAX_CLIENTS:
        rested_at.popitem(last=False)
