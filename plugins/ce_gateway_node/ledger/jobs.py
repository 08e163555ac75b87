"""The ledger's rules for jobs.

A bid goes pending, claimed, running, awaiting settlement, settled, and is paid once, at the cost
that its payer co-signs. A deployment names its host, pays by heartbeat for the time it has run, and
is over when its container is. A job holds its lock for as long as it is in `state.jobs`.
"""

from ce_gateway_node.identity import settlement_message, signed_by
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.facts import Leg, between
from ce_gateway_node.ledger.ledger import Effect, Ledger, footprint
from ce_gateway_node.ledger.records import Entry, InsufficientFunds, Invalid, Unknown
from ce_gateway_node.ledger.state import Job, Stage

EXPIRY_BLOCKS = 1440
_UNFINISHED = (Stage.PENDING, Stage.CLAIMED, Stage.RUNNING)


def bid(ledger: Ledger, entry: Entry, offer: r.JobBid) -> Effect:
    payer = entry.record.signer
    if offer.host == payer:
        raise Invalid("node_id must be another node")
    ledger.require_free(payer, "bid", offer.bid)
    if offer.host is None and ledger.state.accounts.view(payer).balance <= 0:
        raise InsufficientFunds("the balance is zero")
    ledger.require_room_to_lock(payer)
    ledger.require_room_to_bid(payer, footprint(offer.workload, offer.grant))

    def effect() -> None:
        account = ledger.state.accounts.edit(payer)
        account.locked_bids += offer.bid
        account.open_locks += 1
        job = Job(
            id=entry.id,
            position=entry.position,
            payer=payer,
            bid=offer.bid,
            workload=offer.workload,
            deployed=offer.host is not None,
            grant=offer.grant,
            host=offer.host,
            height=ledger.height,
            created_ms=entry.time_ms,
        )
        ledger.state.jobs.put(job.id, job)
        ledger.count_bid(job, +1)
        ledger.add_transaction(entry, offer.bid, Leg(payer, "out", offer.host))

    return effect


def claim(ledger: Ledger, entry: Entry, claiming: r.JobClaim) -> Effect:
    job = _open(ledger, claiming.job)
    host = entry.record.signer
    if job.stage != Stage.PENDING or host == job.payer or job.host not in (None, host):
        raise Invalid("the job is not this node's to claim")
    if expired(ledger, job):
        raise Invalid("the bid has expired")

    def effect() -> None:
        ledger.state.jobs.put(job.id, job)
        job.host, job.stage = host, Stage.CLAIMED

    return effect


def start(ledger: Ledger, entry: Entry, starting: r.JobStart) -> Effect:
    job = _hosted(ledger, entry, starting.job, Stage.CLAIMED)

    def effect() -> None:
        ledger.state.jobs.put(job.id, job)
        job.stage, job.container, job.started_ms = Stage.RUNNING, starting.container, entry.time_ms

    return effect


def end(ledger: Ledger, entry: Entry, ending: r.JobEnd) -> Effect:
    stages = (Stage.RUNNING,) if ending.failure is None else _UNFINISHED
    job = _hosted(ledger, entry, ending.job, *stages)

    def effect() -> None:
        ledger.state.jobs.put(job.id, job)
        if ending.failure is not None:
            job.stage, job.failure = Stage.FAILED, ending.failure
        else:
            job.stage = Stage.SETTLED if job.deployed else Stage.EXITED
        if job.deployed:
            _release(ledger, job)

    return effect


def withdraw(ledger: Ledger, entry: Entry, withdrawal: r.JobWithdraw) -> Effect:
    job = _open(ledger, withdrawal.job)
    if entry.record.signer != job.payer or not job.deployed or not job.waiting:
        raise Invalid("only its payer can withdraw a deployment, and only before it starts")

    def effect() -> None:
        job.stage, job.failure, job.withdrawn = Stage.FAILED, "the host did not answer", True
        _release(ledger, job)

    return effect


def heartbeat(ledger: Ledger, entry: Entry, beat: r.Heartbeat) -> Effect:
    job = _hosted(ledger, entry, beat.job, Stage.RUNNING)
    host = entry.record.signer
    whole = job.workload.duration_secs * 1000
    # The log's clock bounds the claim, so a host cannot bill ahead.
    ran = min(beat.ran_ms, entry.time_ms - job.started_ms, whole)
    amount = job.bid * ran // whole - job.paid
    if not job.deployed or amount <= 0:
        raise Invalid("nothing is due")

    def effect() -> None:
        ledger.state.jobs.put(job.id, job)
        job.paid += amount
        job.height = ledger.height
        ledger.state.accounts.edit(job.payer).locked_bids -= amount
        ledger.pay(job.payer, host, amount, heartbeat=True)
        ledger.add_transaction(entry, amount, *between(job.payer, host))

    return effect


def settle(ledger: Ledger, entry: Entry, settlement: r.JobSettle) -> Effect:
    job = _open(ledger, settlement.job)
    host = entry.record.signer
    cost = settlement.cost
    if job.host != host:
        raise Invalid(f"settle a job on its host: {job.host or 'it has none yet'}")
    if job.deployed:
        raise Invalid("a deployed job pays by heartbeat, and needs no settlement")
    if cost > job.bid:
        raise Invalid(f"cost is more than the bid of {job.bid}")
    message = settlement_message(job.id, host, cost)
    if not signed_by(job.payer, message, bytes.fromhex(settlement.payer_sig)):
        raise Invalid("payer_sig is not the payer's signature of this job, host and cost")
    if job.stage in _UNFINISHED:
        raise Invalid("the job is still running; wait for awaiting_settlement, or DELETE it")

    def effect() -> None:
        _release(ledger, job)
        job.stage, job.failure, job.paid = Stage.SETTLED, None, cost
        ledger.pay(job.payer, host, cost)
        ledger.add_transaction(entry, cost, *between(job.payer, host))

    return effect


def expire(ledger: Ledger, entry: Entry, expiry: r.JobExpire) -> Effect:
    job = _open(ledger, expiry.job)
    if entry.record.signer != job.payer:
        raise Invalid(f"only the job's payer, {job.payer}, can expire it")
    failed = job.stage == Stage.FAILED
    if not failed and not expired(ledger, job):
        raise Invalid(f"the bid cannot be expired until height {job.height + EXPIRY_BLOCKS}")

    def effect() -> None:
        _release(ledger, job)
        # A launch that failed is no mark against the payer.
        if not failed:
            job.stage, job.failure = Stage.FAILED, "the bid expired"
            ledger.state.standings.edit(job.payer).expiries += 1
            ledger.record_standing(job.payer)
        ledger.add_transaction(entry)

    return effect


def expired(ledger: Ledger, job: Job) -> bool:
    return ledger.height > job.height + EXPIRY_BLOCKS


def _open(ledger: Ledger, job_id: str) -> Job:
    if job_id not in ledger.state.jobs:
        raise Unknown("no open job has this id")
    return ledger.state.jobs[job_id]


def _hosted(ledger: Ledger, entry: Entry, job_id: str, *stages: Stage) -> Job:
    job = _open(ledger, job_id)
    if job.host != entry.record.signer or job.stage not in stages:
        raise Invalid(f"the job is {job.stage} on host {job.host}")
    return job


def _release(ledger: Ledger, job: Job) -> None:
    ledger.count_bid(ledger.state.jobs.retire(job.id), -1)
    account = ledger.state.accounts.edit(job.payer)
    account.locked_bids -= job.bid - job.paid
    account.open_locks -= 1
