"""Properties of the ledger over random histories, valid and not."""

import contextlib
import random
from collections import Counter

import msgspec
import pytest

from ce_gateway_node.identity import Identity, receipt_message, settlement_message
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger import rules
from ce_gateway_node.ledger.facts import Transaction
from ce_gateway_node.ledger.ledger import Ledger
from ce_gateway_node.ledger.state import Peer
from ce_gateway_node.replication import sealer
from ce_gateway_node.replication.database import NodeDatabase

KEYS = {key.id: key for key in (Identity(bytes([n]) * 32) for n in range(4))}
IDS = list(KEYS)
WORK = r.Workload(image="a", cpu_cores=1, mem_mb=8, duration_secs=5)


def founded(burn_bps=100):
    genesis = r.Record(IDS[0], 1, r.Genesis(1000, burn_bps))
    return Ledger(rules.founded(r.Entry("00" * 32, 0, 0, genesis)))


def snapshot(state):
    return msgspec.json.encode([state.chain, dict(state.tables())], order="sorted")


def money(state):
    """Everything but nonces, which even a refused record spends."""
    accounts = {id_: msgspec.structs.replace(state.accounts.view(id_), nonce=0) for id_ in IDS}
    return msgspec.json.encode([state.chain, dict(state.tables(), accounts=accounts)])


def plausible(chance, state, now):
    """A signer and a record's body. Most are right but for one thing, or altogether."""
    anyone, other = chance.choice(IDS), chance.choice(IDS)
    free = state.accounts.view(anyone).free
    amount = chance.choice([0, 1, 99, free // 7, free // 3, free, free + 1, 2**130])

    def usually(right):
        return right if right and chance.random() < 0.85 else anyone

    options = [
        (anyone, r.Seal(now // 1000 + chance.choice([0, 0, 0, 1]))),
        (anyone, r.Seal(now // 1000)),
        (anyone, r.Transfer(other, amount)),
        (anyone, r.JobBid(WORK, amount, chance.choice([None, other]))),
        (anyone, r.ChannelOpen(other, amount, state.chain.height + chance.randrange(9))),
        (anyone, chance.choice([r.HostBond(amount // 9), r.HostUnbond()])),
    ]
    for job in chance.sample(list(state.jobs.values()), min(2, len(state.jobs))):
        cost = chance.choice([0, job.bid // 2, job.bid, job.bid + 1])
        message = settlement_message(job.id, job.host or other, cost)
        options += [
            (usually(job.host), r.JobClaim(job.id)),
            (usually(job.host), r.JobStart(job.id, job.id)),
            (usually(job.host), r.JobEnd(job.id, chance.choice([None, None, None, "no"]))),
            (usually(job.host), r.Heartbeat(job.id, chance.randrange(9000))),
            (
                usually(job.host),
                r.JobSettle(job.id, cost, KEYS[usually(job.payer)].sign(message).hex()),
            ),
        ]
        if chance.random() < 0.2:
            options.append(
                (usually(job.payer), chance.choice([r.JobExpire, r.JobWithdraw])(job.id))
            )
    for id_, channel in chance.sample(list(state.channels.items()), min(1, len(state.channels))):
        cumulative = chance.choice([0, channel.capacity // 2, channel.capacity + 1])
        signature = KEYS[usually(channel.payer)].sign(
            receipt_message(id_, channel.host, cumulative)
        )
        options += [
            (usually(channel.host), r.ChannelClose(id_, cumulative, signature.hex())),
            (usually(channel.payer), r.ChannelExpire(id_)),
        ]
    return chance.choice(options)


def require_sound(state):
    accounts = state.accounts
    assert sum(a.balance for a in accounts.values()) == state.chain.emitted - state.chain.burned
    standings = state.standings.values()
    assert sum(each.spent - each.earned for each in standings) == state.chain.burned
    for id_, account in accounts.items():
        jobs = [job for job in state.jobs.values() if job.payer == id_]
        channels = [channel for channel in state.channels.values() if channel.payer == id_]
        assert all(0 <= job.paid <= job.bid for job in jobs)
        assert account.locked_bids == sum(job.bid - job.paid for job in jobs)
        assert account.locked_channels == sum(channel.capacity for channel in channels)
        assert account.open_locks == len(jobs) + len(channels)
        assert account.free >= 0 and account.bond >= 0


@pytest.mark.parametrize("seed", range(6))
async def test_random_histories_keep_every_sum_and_replay_alike(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("ce_gateway_node.ledger.jobs.EXPIRY_BLOCKS", 30)
    monkeypatch.setattr(rules, "UNBOND_BLOCKS", 3)
    chance, burn = random.Random(seed), [100, 8000, 10_000][seed % 3]
    ledger, entries, now, drawn, limits = founded(burn), [], 0, Counter(), {}
    for position in range(1, 2500):
        now += chance.randrange(400)
        signer, body = plausible(chance, ledger.state, now)
        record = r.Record(signer, position, body)
        # A copy of an old record, or its content under a new nonce.
        if (again := chance.random()) < 0.1 and entries:
            record = chance.choice(entries[-40:]).record
            record = r.Record(record.signer, position, record.body) if again < 0.07 else record
        entries.append(entry := r.Entry(f"{position:064x}", position, now, record))
        before, seen = money(ledger.state), len(ledger.facts)
        try:
            rules.apply(ledger, entry)
        except r.Invalid:
            assert (money(ledger.state), len(ledger.facts)) == (before, seen)
            continue
        assert record.nonce == position
        require_sound(ledger.state)
        for fact in (fact for fact in ledger.facts[seen:] if isinstance(fact, Transaction)):
            if fact.kind in ("JobBid", "ChannelOpen"):
                limits[fact.id] = fact.amount
            elif lock := getattr(record.body, "job", getattr(record.body, "channel", None)):
                drawn[lock] += fact.amount
                assert drawn[lock] <= (
                    limits[lock] if fact.kind == "Heartbeat" else limits.pop(lock)
                )
    kinds = {fact.kind for fact in ledger.facts if isinstance(fact, Transaction)}
    assert len(kinds) == 11, kinds

    # Again, through the database: saved, closed and loaded at random points.
    database = await NodeDatabase.open(tmp_path, IDS[0], 86400, 86400)
    database.state = founded(burn).state
    for entry in entries:
        with contextlib.suppress(r.Invalid):
            rules.apply(Ledger(database.state), entry)
        database.position = entry.position
        if chance.random() < 0.004:
            await database.close()
            database = await NodeDatabase.open(tmp_path, IDS[0], 86400, 86400)
    await database.close()
    assert snapshot(database.state) == snapshot(ledger.state)


def seal(ledger, signer, slot, time_ms):
    nonce = ledger.state.accounts.view(signer).nonce + 1
    rules.apply(ledger, r.Entry("11" * 32, 1, time_ms, r.Record(signer, nonce, r.Seal(slot))))


def test_only_the_first_seal_appended_in_its_slot_earns_the_reward():
    ledger = founded()
    seal(ledger, IDS[0], 5, 5999)
    for slot, time_ms in [(5, 5999), (6, 5999), (6, 7000), (4, 4000)]:
        with pytest.raises(r.Invalid):
            seal(ledger, IDS[1], slot, time_ms)
    assert (ledger.state.chain.height, ledger.state.chain.emitted) == (1, 1000 * 10**18)


def test_the_reward_halves_every_210000_blocks():
    ledger = founded()
    ledger.state.chain.height = 209_998
    seal(ledger, IDS[0], 1, 1000)
    seal(ledger, IDS[1], 2, 2000)
    assert [ledger.state.accounts[id_].balance // 10**18 for id_ in IDS[:2]] == [1000, 500]


def test_live_nodes_take_turns_and_a_silent_one_loses_its_own():
    state = founded().state
    for id_, seen_ms in zip(IDS, (999_000, 999_000, 999_000, 1), strict=True):
        state.peers.put(id_, Peer(seen_ms=seen_ms))
    turns = [
        [sealer.turn_ms(state, id_, s) - s * 1000 for id_ in IDS[:3]] for s in range(999, 1002)
    ]
    for each in (*turns, *zip(*turns, strict=True)):
        assert sorted(each) == [0, 333, 666]


def test_a_host_cannot_bill_ahead_of_the_logs_clock():
    ledger, (payer, host) = founded(), IDS[:2]
    seal(ledger, payer, 0, 0)
    job = "22" * 32
    steps = [
        (payer, r.JobBid(WORK, 500, host), 0),
        (host, r.JobClaim(job), 0),
        (host, r.JobStart(job, job), 1000),
        (host, r.Heartbeat(job, 5000), 3000),
    ]
    for nonce, (signer, body, time_ms) in enumerate(steps, 2):
        rules.apply(ledger, r.Entry(job, nonce, time_ms, r.Record(signer, nonce, body)))
    assert (ledger.state.jobs[job].paid, ledger.state.accounts[host].balance) == (200, 198)


def test_a_full_block_refuses_transactions_and_still_seals(monkeypatch):
    monkeypatch.setattr(rules, "MAX_BLOCK_TRANSACTIONS", 3)
    ledger = founded()
    seal(ledger, IDS[0], 0, 0)
    entries = [
        r.Entry("33" * 32, n, 0, r.Record(IDS[0], n, r.Transfer(IDS[1], 1))) for n in (2, 3, 4)
    ]
    rules.apply(ledger, entries[0])
    rules.apply(ledger, entries[1])
    with pytest.raises(rules.BlockFull):
        rules.apply(ledger, entries[2])
    seal(ledger, IDS[0], 1, 1000)
    assert ledger.facts[-1].tx_count == 3
