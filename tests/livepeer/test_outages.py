"""A session by the hour pays only for the time in which it could be served."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from ce_gateway.testing import sample_app
from tests.payments.test_audit import seller  # noqa: F401
from tests.payments.test_billing import LIVE
from tests.support.books import Rail, charges, paying, settled_books
from tests.support.programs import free_port
from tests.support.waiting import eventually


class Runner:
    """An app that can die and come back, behind a gateway whose clock the test moves."""

    def __init__(self):
        self.port, self.now, self._stack = free_port(), 0, AsyncExitStack()

    async def revive(self):
        await (server := web.AppRunner(sample_app(), shutdown_timeout=0.01)).setup()
        self._stack.push_async_callback(server.cleanup)
        await web.TCPSite(server, "127.0.0.1", self.port).start()

    async def kill(self):
        await self._stack.aclose()

    async def beat(self, **fields):
        url = f"http://127.0.0.1:{self.port}"
        answer = await self.orch.register(
            secret=self.secret, runner_url=url, price_info=LIVE, **fields
        )
        self.secret = answer.get("heartbeat_secret", self.secret)

    async def at(self, second):
        self.now = second * 1000
        await self.orch.skip(0)

    async def seconds_charged(self):
        await eventually(lambda: charges(self.orch.gateway.store))
        await settled_books(self.orch)
        (entry,) = await charges(self.orch.gateway.store)
        return entry["outcome"], int(entry["amount"]) // 100

    async def is_known_down(self):
        endpoint = self.orch.gateway.orchestrator.fleet.runners["r1"].endpoint
        await eventually(lambda: endpoint.outage(10**9)[1] == 10**9)


@pytest.fixture
async def runner(orchestrator, stack):
    runner = Runner()
    stack.push_async_callback(runner.kill)
    await runner.revive()
    runner.orch, runner.secret = await orchestrator(Rail()), "bootstrap-secret"
    runner.orch.gateway.clock.now = lambda: runner.now
    await runner.beat()
    runner.session = await runner.orch.reserve(headers=paying(10_000))
    return runner


async def test_a_reader_that_waits_on_a_dead_runners_channel_is_not_being_served(runner, http):
    waiting = asyncio.ensure_future(http.get(f"{await runner.session.channel()}/0"))
    await runner.at(5)
    await runner.beat()
    await runner.kill()
    await runner.at(36)
    assert await runner.seconds_charged() == ("runner_expired", 5)
    await waiting


@pytest.mark.parametrize("is_probed", [False, True])
async def test_nothing_is_owed_from_the_first_failure_though_the_heartbeats_go_on(
    runner, is_probed
):
    await runner.at(5)
    await runner.kill()
    assert (await runner.session.get()).status == 502
    if is_probed:
        await runner.is_known_down()
    runner.now = 25_000
    await runner.beat()
    await runner.session.stop()
    assert await runner.seconds_charged() == ("client_stop", 5)


async def test_the_clock_runs_again_once_the_app_answers(runner):
    await runner.at(5)
    await runner.kill()
    assert (await runner.session.get()).status == 502
    await runner.is_known_down()
    await runner.at(20)
    await runner.revive()
    assert (await runner.session.get()).status == 200
    await runner.at(23)
    await runner.session.stop()
    assert await runner.seconds_charged() == ("client_stop", 8)


async def test_a_runner_that_reports_an_error_earns_nothing_meanwhile(runner):
    await runner.at(4)
    await runner.beat(status="error")
    assert (await runner.session.get()).status == 404
    await runner.at(24)
    await runner.beat()
    await runner.at(26)
    await runner.session.stop()
    assert await runner.seconds_charged() == ("client_stop", 6)


async def test_a_dead_app_is_found_with_no_traffic(runner):
    await runner.at(3)
    assert (await runner.session.get()).status == 200
    await runner.kill()
    await runner.at(10)
    await runner.is_known_down()
    await runner.at(25)
    await runner.session.stop()
    assert await runner.seconds_charged() == ("client_stop", 3)


async def test_a_request_that_only_its_own_client_makes_fail_stops_no_clock(orchestrator, app):
    async def hangs_up(request):
        request.transport.abort()
        return web.Response()

    orch, now, app.handlers["/poison"] = await orchestrator(Rail()), 0, hangs_up
    orch.gateway.clock.now = lambda: now
    await orch.register(price_info=LIVE)
    session = await orch.reserve(headers=paying(10_000))
    assert (await session.get("/poison")).status == 502
    await eventually(lambda: not orch.gateway.orchestrator.fleet.runners["r1"].endpoint.failure)
    now = 5000
    assert (await session.get("/poison")).status == 502
    await session.stop()
    assert (await settled_books(orch))["test", "alice"].charged == 500


async def test_sessions_are_served_through_a_drain(seller):  # noqa: F811
    session = await seller.reserve("live", headers=paying(10_000))
    stream = await seller.call("/events", "timed", headers=paying(10_000, "bob"))
    stopping = asyncio.ensure_future(seller.process.kill(signal.SIGTERM))
    await eventually(lambda: "draining" in seller.process.log)
    assert (await session.get()).status == 200
    assert (await seller.call("/", "fixed", headers=paying(100))).status == 503
    stream.close()
    assert await stopping == 0
