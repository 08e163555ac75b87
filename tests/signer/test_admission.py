"""How many requests the signer takes, how large, and for how long."""

import asyncio

from ce_gateway import hookimpl
from tests.support.waiting import eventually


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


async def test_a_request_past_its_deadline_is_a_503(signer, monkeypatch):
    monkeypatch.setattr("ce_gateway_signer.api.DEADLINE", 0.05)
    service = await signer(Gate())
    assert (await service.pay()).status == 503
    assert await service.metric("signer_payments_total", outcome="error") == 1
