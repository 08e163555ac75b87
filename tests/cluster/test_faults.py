"""Three replicas behind nginx take 200 paying sessions while they are killed at random."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from ce_gateway.livepeer.session import decode_record
from ce_gateway_tickets.recipient.issuer import Issuer
from ce_gateway_tickets.recipient.winners import decode_winner
from ce_gateway_tickets.settings import TicketSettings
from tests.support.books import all_balances, exactly_paid_in
from tests.support.orchestrator import Orchestrator
from tests.support.tickets import Challenge, Payer
from tests.support.waiting import eventually
from tests.tickets.prices import LIVE, PER_SECOND

SEED = 7
CAPACITY = {"live": 200, "calls": 6}
CLIENTS = 210
KILLS = 4
#: A ticket pays for two seconds, and one in 400 wins.
TICKETS = {"ticket_ev": 3 * PER_SECOND, "face_value": 800 * PER_SECOND}
#: Clients stay this many tickets ahead of the clock, so that a slow machine ends no session.
AHEAD = 30


class Client:
    """Sends a payment again when it cannot tell what became of it, as nginx does too."""

    def __init__(self, http, url, payer, chance):
        self.http, self.url, self.payer, self.chance = http, url, payer, chance
        self.challenge = None
        self.acknowledged = set()
        self.unsure = 0

    async def post(self, url, headers=None):
        while True:
            with suppress(aiohttp.ClientError):
                async with self.http.post(url, headers=headers) as response:
                    if response.status < 500 or b"capacity" in await response.read():
                        return response.status, await response.json()
            self.unsure += 1
            await asyncio.sleep(0.2)

    async def pay(self, url, count):
        nonces = range(self.challenge.last_nonce + 1, self.challenge.last_nonce + count + 1)
        headers = self.challenge.pay(count)
        copies = 2 if self.chance.random() < 0.1 else 1
        answers = await asyncio.gather(*(self.post(url, headers) for _ in range(copies)))
        statuses = [status for status, _ in answers]
        assert statuses.count(200) <= 1 and set(statuses) <= {200, 403, 404, 503}, answers
        if 200 in statuses:
            self.acknowledged.update(nonces)
        return statuses

    async def run(self, finished):
        await asyncio.sleep(self.chance.uniform(0, 3))
        status, body = await self.post(self.url, self.payer.headers)
        if status == 503:
            return
        assert status == 402, body
        self.challenge = Challenge(self.payer, body)
        await self.pay(self.url, AHEAD)
        began = time.monotonic()
        while not finished.is_set():
            due = AHEAD + int(time.monotonic() - began) // 2 - self.challenge.last_nonce
            if 404 in await self.pay(self.challenge.payment_url, max(due, 1)):
                assert not self.acknowledged, "a paid session was lost"
                return
            await asyncio.sleep(self.chance.uniform(1, 6))

    async def stop(self):
        await self.post(self.challenge.payment_url.replace("/payment", "/stop"))


class History:
    """Every commit, in order."""

    def __init__(self):
        self.records, self.open, self.peak = {}, Counter(), Counter()

    def changed(self, session_id, value):
        record, before = decode_record(value), self.records.get(session_id)
        self.records[session_id] = record
        self.open[record.runner_id] += (not record.reason) - bool(before and not before.reason)
        self.peak |= self.open


@pytest.mark.timeout(400)
async def test_no_kill_loses_money_or_leaks_a_slot(deployment, valkey, auditor, http, app):
    chance, anvil, history = random.Random(SEED), deployment.anvil, History()
    await auditor.watch("session", history.changed)
    await deployment.start(3, valkey.sections(), TICKETS, heartbeat_ttl="1h")
    orch = Orchestrator({"orchestrator": deployment.url}, http, app)
    await orch.register(runner_id="live", capacity=CAPACITY["live"], price_info=LIVE)
    await orch.register(runner_id="calls", capacity=CAPACITY["calls"], mode="single-shot")
    payers, finished = [Payer(await anvil.account()) for _ in range(4)], asyncio.Event()
    url = f"{deployment.url}/apps/live/session"
    clients = [
        Client(http, url, chance.choice(payers), random.Random(chance.random()))
        for _ in range(CLIENTS)
    ]

    async def slow(request):
        await asyncio.sleep(2)
        return web.Response()

    app.handlers["/slow"] = slow

    async def make_calls():
        while not finished.is_set():
            with suppress(aiohttp.ClientError):
                async with await orch.call("/slow", "calls") as response:
                    await response.read()
            await asyncio.sleep(0.3)

    async def kill_replicas():
        for _ in range(KILLS):
            await asyncio.sleep(chance.uniform(0.5, 2))
            victim = chance.choice(deployment.processes)
            await victim.kill()
            await victim.start()
        await eventually(lambda: history.open["live"] >= CAPACITY["live"], within=60)
        finished.set()

    async with asyncio.TaskGroup() as group:
        for work in [client.run(finished) for client in clients]:
            group.create_task(work)
        for _ in range(CAPACITY["calls"] + 2):
            group.create_task(make_calls())
        group.create_task(kill_replicas())
    await auditor.sync()
    assert history.open["live"] == CAPACITY["live"], "a funded session ended"
    clients = [client for client in clients if client.challenge]
    await asyncio.gather(*(client.stop() for client in clients))

    async def no_slot_is_held():
        return not await auditor.scan("slots") and not +history.open

    await eventually(no_slot_is_held, within=30)
    assert history.peak == CAPACITY
    assert "gateway_lost" in {record.reason for record in history.records.values()}
    assert [runner["capacity_used"] for runner in await orch.runners()] == [0, 0]

    # Acknowledged <= credited <= signed, ticket by ticket, and each was credited once.
    secret = await auditor.secret(f"tickets_{anvil.chain_id}")
    issuer = Issuer(TicketSettings.model_validate(TICKETS), deployment.key.address, secret)
    guards, earned, won, tally = await auditor.scan("ticket_nonces"), 0, set(), Counter()
    guards = {name.partition(":")[2]: bits for name, bits in guards.items()}
    for client in clients:
        challenge, key = client.challenge, client.payer.key
        params, record = challenge.params, history.records.get(challenge.manifest_id)
        bits = int.from_bytes(guards.get(params.rand_hash.hex(), b""))
        credited = {nonce for nonce in range(bits.bit_length()) if bits >> nonce & 1}
        assert client.acknowledged <= credited <= set(range(1, challenge.last_nonce + 1))
        assert 0 <= len(credited) * params.ev - (record.sale.held if record else 0) < 1
        assert record is None or record.charged <= record.sale.held
        earned += len(credited) * params.ev
        rand = issuer.rand(params, challenge.info.auth_token)
        hashes = params.ticket_hashes(key.address, credited)
        won |= {each.hex() for each in hashes if params.wins(key.sign(each), rand)}
        tally.update(acknowledged=len(client.acknowledged), credited=len(credited))
        tally.update(signed=challenge.last_nonce, unsure=client.unsure)
    assert sum(map(exactly_paid_in, (await all_balances(auditor)).values())) == earned
    assert won and (await auditor.scan(f"winner_{anvil.chain_id}")).keys() == won

    # The replica that redeems dies as soon as it has begun, and stays dead.
    await anvil.mine(41)
    await eventually(lambda: anvil.sent_by(deployment.key.address), within=60)
    (holder,) = [held for duty, held in (await auditor.scan("duty")).items() if "redeem" in duty]
    url = json.loads(await auditor.get(f"replica/{holder.decode()}"))["url"]
    await next(each for each in deployment.processes if each.urls["orchestrator"] == url).kill()

    async def all_settled():
        await anvil.mine()
        await asyncio.sleep(0.3)
        return not await auditor.scan(f"winner_{anvil.chain_id}")

    await eventually(all_settled, within=120)
    settled = await auditor.scan(f"settled_{anvil.chain_id}")
    assert {name: decode_winner(value).state for name, value in settled.items()} == dict.fromkeys(
        won, "confirmed"
    )
    assert await anvil.fees(deployment.key.address) == len(won) * TICKETS["face_value"]
    assert await anvil.sent_by(deployment.key.address) == len(won)
    assert not [each.log for each in deployment.processes if "Traceback" in each.log]
    print(dict(tally), "winners:", len(won))
