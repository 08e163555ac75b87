"""After a restore, no spent receipt buys anything, and the highest known one is collected."""

import pytest

from tests.credits.careless import reason
from tests.credits.test_settlement import settled
from tests.support.backups import back_up, restore, same_place
from tests.support.credits import CREDIT


@pytest.mark.parametrize(("is_lost", "collected"), [(False, [2, 3]), (True, [1])])
async def test_channels_from_before_are_closed(market, tmp_path, is_lost, collected):
    seller, known = await market.seller(), await market.channel()
    assert (await seller.call(headers=known.receipt(1))).status == 200
    saved = await back_up(seller.gateway, tmp_path / "one.backup")
    later = await market.channel()
    spent = [known.receipt(2), later.receipt(3)]
    for receipt in spent:
        assert (await seller.call(headers=receipt)).status == 200

    await restore(seller.gateway, saved, is_lost)
    seller = await market.replica(same_place(seller.gateway))
    for receipt in spent:
        assert await reason(seller.call(headers=receipt)) == "channel_closed"
    assert sorted(await settled(market, seller)) == [each * CREDIT for each in collected]
    assert (await seller.call(headers=(await market.channel()).receipt(1))).status == 200
