"""The CPU of giving one call a slot, with no HTTP around it."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AsyncExitStack
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import uvloop

from benchmarks.measure import Result
from ce_gateway.apps.queue import Waiter
from ce_gateway.gateway import Gateway, load_config
from ce_gateway.runtime.ids import next_serial
from ce_gateway.testing import sample_app, serving

CALLS, ROUNDS, CAPACITY = 20_000, 7, 8


def results() -> Iterator[Result]:
    costs = uvloop.run(_costs())
    for what, (few, many) in zip(("runners", "calls waiting"), costs, strict=True):
        among = "1,000" if what == "runners" else "10,000"
        ratio = median(large / small for small, large in zip(few, many, strict=True))
        yield Result(f"Taking and freeing a slot, with 2 {what}", median(few) * 1e6, "µs")
        yield Result(f"With {among} {what} / with 2", ratio, "x", at_most=1.5)


async def _costs() -> list[tuple[list[float], list[float]]]:
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(serving(sample_app()))

        async def fleet_of(count: int) -> Any:
            runners = [{"url": url, "id": f"r{n}", "capacity": CAPACITY} for n in range(count)]
            settings = {
                "data_dir": stack.enter_context(TemporaryDirectory()),
                "orchestrator": {
                    "listen": "127.0.0.1:0",
                    "heartbeat_interval": "1h",
                    "heartbeat_ttl": "2h",
                },
                "apps": {"app": {"runners": runners, "max_queue": 20_000}},
            }
            gateway: Any = await stack.enter_async_context(Gateway(load_config(None, settings)))
            return gateway.orchestrator.fleet

        small, large = await fleet_of(2), await fleet_of(1000)
        choices = [(_choose(small), _choose(large)) for _ in range(ROUNDS)]
        waits = [(await _wait(small, 2), await _wait(small, 10_000)) for _ in range(ROUNDS)]
    return [
        ([few for few, _ in rounds], [many for _, many in rounds]) for rounds in (choices, waits)
    ]


def _choose(fleet: Any) -> float:
    """Half of all slots are in use, and the oldest call ends first."""
    candidates, slots = fleet.apps.by_name["app"].candidates, fleet.slots
    count = len(candidates.runners) * CAPACITY // 2
    held = deque(slots.take(candidates.pick().counts, "a") for _ in range(count))
    began = time.thread_time()
    for _ in range(CALLS):
        held.append(slots.take(candidates.pick().counts, "a"))
        held.popleft().release()
    cost = (time.thread_time() - began) / CALLS
    for slot in held:
        slot.release()
    return cost


async def _wait(fleet: Any, waiting: int) -> float:
    """Every slot is in use, and each payer that is served comes back to the queue."""
    app, queue, served = fleet.apps.by_name["app"], fleet.queue, asyncio.Queue[Any]()

    async def payer(name: str) -> None:
        while True:
            granted = await queue.wait(
                Waiter(app, name, None, (0, time.time_ns(), next_serial()), False),
                app.candidates,
                600,
            )
            served.put_nowait(granted[1])

    held = deque(fleet.slots.take(app.candidates.pick().counts, "a") for _ in range(2 * CAPACITY))
    payers = [asyncio.create_task(payer(f"payer{n}")) for n in range(waiting)]
    await asyncio.sleep(0)
    began = time.thread_time()
    for _ in range(CALLS):
        held.popleft().release()
        held.append(await served.get())
    cost = (time.thread_time() - began) / CALLS
    for task in payers:
        task.cancel()
    await asyncio.wait(payers)
    for slot in held:
        slot.release()
    return cost
