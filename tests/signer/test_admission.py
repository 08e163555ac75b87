"""How many requests the signer takes, how large, and for how long."""

import asyncio
import io
import json

import pytest

from ce_gateway import hookimpl
from ce_gateway_tickets.protocol import wire
from tests.support.signer import challenge
from tests.support.waiting import eventually
from tests.support.wire import send, status


class Gate:
    def __init__(self):
        self.waiting, self.open = 0, asyncio.Event()

    @hookimpl
    async def authorize_signing(self):
        self.waiting += 1
        await self.open.wait()


async def test_the_65th_request_at_once_is_turned_away(signer):
    service = await signer(gate := Gate())
    admitted = asyncio.gather(*(service.pay() for _ in range(64)))
    await eventually(lambda: gate.waiting == 64)
    assert (await service.pay()).status == 503
    gate.open.set()
    assert {answer.status for answer in await admitted} == {200}
    assert (await service.pay()).status == 200


@pytest.fixture
def run_out(monkeypatch):
    """Waits for a timeout of that many seconds to begin, and ends it at once."""
    begun, enter = [], asyncio.Timeout.__aenter__

    async def noted(timeout):
        if timeout.when() is not None:
            begun.append((timeout.when() - asyncio.get_running_loop().time(), timeout))
        return await enter(timeout)

    async def run_out(seconds):
        def matching():
            return [timeout for left, timeout in begun if seconds * 0.9 < left < seconds + 0.01]

        begun.clear()
        (await eventually(matching))[0].reschedule(0)

    monkeypatch.setattr(asyncio.Timeout, "__aenter__", noted)
    return run_out


async def test_a_request_has_thirty_seconds(signer, run_out):
    service = await signer(Gate())
    # The client's own timeout for connecting is thirty seconds too, so connect first.
    await service.address()
    answer, _ = await asyncio.gather(service.pay(), run_out(30))
    assert (answer.status, await service.metric("refusals_total", reason="deadline")) == (503, 1)
    assert await service.metric("signer_payments_total", outcome="error") == 1


async def test_a_body_has_five_seconds(signer, run_out):
    unfinished = (
        b"POST /generate-live-payment HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 9\r\n\r\n{"
    )
    (head, _), _ = await asyncio.gather(send((await signer()).url, unfinished), run_out(5))
    assert status(head) == 408


async def test_a_body_may_have_one_mebibyte(signer):
    service = await signer()
    order = json.dumps({"orchestrator": wire.encode(challenge()), "type": "fixed"}).encode()
    for size, expected in (1 << 20, 200), ((1 << 20) + 1, 400):
        assert (await service.post(data=io.BytesIO(order.ljust(size)))).status == expected


async def test_posts_that_stall_take_no_turn_from_signing(signer, stack):
    service = await signer()
    head = b"POST /generate-live-payment HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    for _ in range(100):
        _, writer = await asyncio.open_connection(*service.gateway.addresses["signer"])
        stack.callback(writer.close)
        writer.write(head)
    assert await service.statuses(challenge(), challenge(), challenge()) == [200] * 3
