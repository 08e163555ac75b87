"""After a restore, no spent ticket buys anything, and no winner that can be read is lost."""

from ce_gateway.backup import file
from ce_gateway.store import MIGRATED
from ce_gateway_tickets.chain.network import network_of
from tests.support.backups import back_up, restore, same_place
from tests.support.waiting import eventually
from tests.tickets.prices import CERTAIN, FACE


async def test_tickets_from_before_are_void_and_their_winners_are_redeemed(
    ethereum, orchestrator, tmp_path
):
    world, idle = ethereum, {"settle_interval": "1h"}
    orch = await world.open(tickets=CERTAIN, **idle)
    before = await world.session()
    saved = await back_up(orch.gateway, tmp_path / "one.backup")
    after = await world.challenge()
    assert (await world.ask(opening := after.pay(1))).status == 200
    assert (await world.top_up(before, top_up := before.pay(1))).status == 200

    assert "Kept: 2 winning tickets" in await restore(orch.gateway, saved)
    sections = await world.sections(tickets=CERTAIN) | same_place(orch.gateway)
    listen = orch.url.removeprefix("http://")
    world.orch = await orchestrator(sections=sections, listen=listen, heartbeat_ttl="1h")
    world.chain, _ = await network_of(world.orch.gateway)
    assert (await world.ask(opening)).status == 403
    assert (await world.top_up(before, top_up)).status in (403, 404)
    settled = await eventually(lambda: world.settled(3), within=60)
    assert [(each.state, each.paid) for each in settled] == [("confirmed", FACE)] * 3
    await world.session()


async def test_a_second_restore_keeps_the_winners_that_the_first_has_kept(ethereum, tmp_path):
    orch = await ethereum.open(tickets=CERTAIN, settle_interval="1h")
    await ethereum.session()
    await file.write(from_before_tickets := tmp_path / "one.backup", _only_a_format())
    for _ in range(2):
        assert "Kept: 1 winning ticket" in await restore(orch.gateway, from_before_tickets)


async def _only_a_format():
    yield [(MIGRATED.encode(), b"", None)]
