"""A plugin that publishes the number of asyncio tasks."""

import asyncio

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway


@hookimpl
def startup(gateway: Gateway) -> None:
    tasks = gateway.metrics.gauge("tasks", "Tasks on the event loop.").labels()

    def count() -> None:
        tasks.value = len(asyncio.all_tasks())

    gateway.metrics.on_scrape(count)
