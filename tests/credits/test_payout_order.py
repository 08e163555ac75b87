from tests.credits.careless import ended
from tests.credits.test_losses import closed_at_one_credit


async def test_a_reclaimed_channel_does_not_take_the_row_of_one_missed_later(careless, caplog):
    node, seller = careless.node, await careless.seller()
    reclaimed = await closed_at_one_credit(node, seller)
    await node.advance(200)
    paid = node.open(1)
    assert (await seller.call(headers=paid.receipt(1))).status == 200
    await node.advance(0)
    node.end(reclaimed)
    await node.advance(0)
    node.end(paid, paid=1)
    # The next look comes a block after the close.
    await node.advance(1)
    with caplog.at_level("INFO"):
        for _ in range(7):
            await node.advance(1)
    assert await ended(seller, "confirmed") == 1
    said = [line for line in caplog.messages if " paid " in line]
    assert [paid.id in line for line in said] == [True], f"reclaimed: {reclaimed.id}"
