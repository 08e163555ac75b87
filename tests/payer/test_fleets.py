"""`pay` in front of a seller that has a queue and several runners."""

import asyncio

import pytest

from tests.apps.conftest import boxes, front  # noqa: F401
from tests.support.books import charges, settled_books
from tests.support.waiting import eventually
from tests.x402.conftest import buyer, facilitator, keystore, payer  # noqa: F401


async def burst_while_one_dies(url, fleet, http):
    async def call():
        async with http.get(f"{url}/?sleep=0.05") as answer:
            return answer.status, await answer.text()

    calls = [asyncio.create_task(call()) for _ in range(16)]
    await eventually(lambda: len(fleet[0].seen) > 1)
    await fleet[0].kill()
    answers = await asyncio.gather(*calls)
    assert {status for status, _ in answers} == {200}, answers
    assert [box.most for box in fleet] == [1, 1]


@pytest.mark.parametrize(("price", "unit"), [("0.001", "fixed"), ("3.6", "hour")])
async def test_each_call_is_charged_once(rail, front, boxes, http, price, unit):  # noqa: F811
    fleet = await boxes("ab")
    runners = [box.listed() for box in fleet]
    chat = await front(runners, sections=rail.sections, price=price, unit=unit)
    await burst_while_one_dies((await rail.proxy(chat.url)).url, fleet, http)
    await settled_books(chat)
    assert [int(each["amount"]) for each in await charges(chat.gateway.store)] == [rail.fee] * 16


async def test_a_wallet_settles_once_for_each_call(front, boxes, http, buyer, facilitator):  # noqa: F811
    fleet, sections = await boxes("ab"), {"x402": facilitator.section()}
    chat = await front([b.listed() for b in fleet], sections=sections, price="0.01", unit="fixed")
    await burst_while_one_dies((await buyer(chat.url)).url, fleet, http)
    (balance,) = (await settled_books(chat)).values()
    assert (balance.paid_in, balance.charged) == (160_000, 160_000)
