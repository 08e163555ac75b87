"""Stripe does not go back in time with the store, so no card payment is lost or counted twice."""

import pytest

from tests.stripe.fake import answer_with
from tests.stripe.seller import Seller, bearer, new_key
from tests.support.backups import back_up, restore, same_place
from tests.support.books import settled_books
from tests.support.waiting import eventually


@pytest.fixture
def opening(start, http, fake, sections, store_sections):
    async def opening(more=(), **settings):
        gateway = await start(sections(**settings) | store_sections | dict(more))
        return Seller(http, gateway.urls, gateway.config.core.data_dir, fake, gateway)

    return opening


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "one.backup"


async def test_later_payments_and_reversals_count_once(opening, fake, key, saved):
    seller, late = await opening(), new_key()
    refunded, open_at_backup = await seller.bought(key), await seller.session(key, "20")
    await back_up(seller.gateway, saved)
    events = [fake.pay(open_at_backup), fake.refund(refunded, 300), fake.refund(refunded, 100)]
    for event in events:
        await seller.notify(event)
    await seller.notify(fake.decide(fake.refunds[1], "failed"))
    later, unpaid = await seller.bought(late, "40"), await seller.session(late, "5")

    said = await restore(seller.gateway, saved)
    assert "Lost" not in said and "Kept: the news of 4 card payments" in said
    seller = await opening(same_place(seller.gateway))
    for event in events:
        await seller.notify(event)
    assert (await seller.balance(key), await seller.balance(late)) == (27, 40)
    await seller.notify(fake.pay(unpaid))
    await seller.notify(fake.refund(later, 1000))
    assert await seller.balance(late) == 35
    await settled_books(seller.gateway)
    assert await seller.gateway.store.scan("stripe_checkouts") == {}


async def test_a_dispute_keeps_its_keys_stopped_while_stripe_is_away(opening, fake, key, saved):
    seller = await opening()
    session = await seller.bought(key)
    await back_up(seller.gateway, saved)
    await seller.notify(fake.dispute(session, 400))
    await restore(seller.gateway, saved)
    fake.fail("GET /v1/events", answer_with(500), times=1000)
    seller = await opening(same_place(seller.gateway))
    assert (await seller.call(key), await seller.balances()) == (403, [6])
    assert len(await seller.payments("?review=true")) == 1
    await seller.notify(fake.decide(fake.disputes[0], "won"))
    assert (await seller.balance(key), await seller.call(key)) == (10, 200)


async def test_an_open_checkout_does_not_bring_a_replaced_key_back(opening, fake, key, http, saved):
    seller = await opening()
    session = await seller.session(key)
    await back_up(seller.gateway, saved)
    await seller.notify(paid := fake.pay(session))
    (shown,) = (await (await http.get(f"{seller.url}/_ce/keys", headers=bearer(key))).json())[
        "keys"
    ]
    rotated = await http.post(f"{seller.url}/_ce/keys/{shown['id']}/rotate", headers=bearer(key))
    successor = (await rotated.json())["key"]
    await restore(seller.gateway, saved)
    seller = await opening(same_place(seller.gateway))
    await seller.notify(paid)
    assert (await seller.balance(key), await seller.balance(successor)) == (None, 10)


@pytest.mark.parametrize("store_sections", [{}], ids=["local"])
async def test_with_no_old_store_the_operator_is_told_how_to_count_once(opening, fake, key, saved):
    seller = await opening()
    session = await seller.session(key)
    await back_up(seller.gateway, saved)
    await seller.notify(fake.pay(session))
    assert "Stripe's dashboard" in await restore(seller.gateway, saved, after_losing_the_store=True)
    seller = await opening(same_place(seller.gateway))
    assert await eventually(lambda: seller.balance(key), within=30) == 10


@pytest.mark.parametrize("store_sections", [{}], ids=["local"])
async def test_play_money_does_not_follow_into_a_backup_that_had_none(
    opening, start, sections, key, saved
):
    gateway = await start({name: each for name, each in sections().items() if name != "stripe"})
    await back_up(gateway, saved)
    await gateway.__aexit__()
    await (seller := await opening(same_place(gateway))).bought(key)
    assert "Lost: 1 credit" in await restore(seller.gateway, saved)
    assert await (await opening(same_place(gateway))).balances() == []


async def test_undoing_a_restore_asks_for_no_kept_payment_again(opening, fake, key, saved):
    seller = await opening()
    await back_up(seller.gateway, saved)
    await seller.notify(fake.refund(await seller.bought(key), 300))
    await restore(seller.gateway, saved)
    (kept,) = seller.data_dir.glob("replaced-*/state.sqlite")
    assert "Lost" not in await restore(seller.gateway, kept)
    seller = await opening(same_place(seller.gateway))
    assert await seller.balance(key) == 7
    await settled_books(seller.gateway)
