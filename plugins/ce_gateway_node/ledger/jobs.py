"""The ledger's rules for jobs.

A bid goes pending, claimed, running, awaiting settlement, settled, and is paid once, at the cost
that its payer co-signs. A deployment names its host, pays by heartbeat for the time it has run, and
is over when its container is. A job holds its lock for as long as it is in `state.jobs`.
"""

from ce_gateway_node.identity import settlement_message, signed_by
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.books import Books, Effect, Leg, between, footprint
from ce_gateway_node.ledger.records import Entry, InsufficientFunds, Invalid, Unknown
from ce_gateway_node.ledger.state import Job, Stage

EXPIRY_BLOCKS = 1440
_UNFINISHED = (Stage.PENDING, Stage.CLAIMED, Stage.RUNNING)


def bid(books: Books, entry: Entry, offer: r.JobBid) -> Effect:
    payer = entry.record.signer
    if offer.host == payer:
        raise Invalid("node_id must be another node")
    books.require_free(payer, "bid", offer.bid)
    if offer.host is None and books.state.accounts.view(payer).balance <= 0:
        raise InsufficientFunds("the balance is zero")
    books.require_room_to_lock(payer)
    books.require_room_to_bid(payer, footprint(offer.workload, offer.grant))

    def effect() -> None:
        account = books.state.accounts.edit(payer)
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
            height=books.height,
            created_ms=entry.time_ms,
        )
        books.state.jobs.put(job.id, job)
        books.count_bid(job, +1)
        books.post(entry, offer.bid, Leg(payer, "out", offer.host))

    return effect


def claim(books: Books, entry: Entry, claiming: r.JobClaim) -> Effect:
    job, host = _open(books, claiming.job), entry.record.signer
    if job.stage != Stage.PENDING or host == job.payer or job.host not in (None, host):
        raise Invalid("the job is not this node's to claim")
    if expired(books, job):
        raise Invalid("the bid has expired")

    def effect() -> None:
        books.state.jobs.put(job.id, job)
        job.host, job.stage = host, Stage.CLAIMED

    return effect


def start(books: Books, entry: Entry, starting: r.JobStart) -> Effect:
    job = _hosted(books, entry, starting.job, Stage.CLAIMED)

    def effect() -> None:
        books.state.jobs.put(job.id, job)
        job.stage, job.container, job.started_ms = Stage.RUNNING, starting.container, entry.time_ms

    return effect


def end(books: Books, entry: Entry, ending: r.JobEnd) -> Effect:
    stages = (Stage.RUNNING,) if ending.failure is None else _UNFINISHED
    job = _hosted(books, entry, ending.job, *stages)

    def effect() -> None:
        books.state.jobs.put(job.id, job)
        if ending.failure is not None:
            job.stage, job.failure = Stage.FAILED, ending.failure
        else:
            job.stage = Stage.SETTLED if job.deployed else Stage.EXITED
        if job.deployed:
            _release(books, job)

    return effect


def withdraw(books: Books, entry: Entry, withdrawal: r.JobWithdraw) -> Effect:
    job = _open(books, withdrawal.job)
    if entry.record.signer != job.payer or not job.deployed or not job.waiting:
        raise Invalid("only its payer can withdraw a deployment, and only before it starts")

    def effect() -> None:
        job.stage, job.failure, job.withdrawn = Stage.FAILED, "the host did not answer", True
        _release(books, job)

    return effect


def heartbeat(books: Books, entry: Entry, beat: r.Heartbeat) -> Effect:
    job, host = _hosted(books, entry, beat.job, Stage.RUNNING), entry.record.signer
    whole = job.workload.duration_secs * 1000
    # The log's clock bounds the claim, so a host cannot bill ahead.
    ran = min(beat.ran_ms, entry.time_ms - job.started_ms, whole)
    amount = job.bid * ran // whole - job.paid
    if not job.deployed or amount <= 0:
        raise Invalid("nothing is due")

    def effect() -> None:
        books.state.jobs.put(job.id, job)
        job.paid += amount
        job.height = books.height
        books.state.accounts.edit(job.payer).locked_bids -= amount
        books.pay(job.payer, host, amount, heartbeat=True)
        books.post(entry, amount, *between(job.payer, host))

    return effect


def settle(books: Books, entry: Entry, settlement: r.JobSettle) -> Effect:
    job, host, cost = _open(books, settlement.job), entry.record.signer, settlement.cost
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
        _release(books, job)
        job.stage, job.failure, job.paid = Stage.SETTLED, None, cost
        books.pay(job.payer, host, cost)
        books.post(entry, cost, *between(job.payer, host))

    return effect


def expire(books: Books, entry: Entry, expiry: r.JobExpire) -> Effect:
    job = _open(books, expiry.job)
    if entry.record.signer != job.payer:
        raise Invalid(f"only the job's payer, {job.payer}, can expire it")
    failed = job.stage == Stage.FAILED
    if not failed and not expired(books, job):
        raise Invalid(f"the bid cannot be expired until height {job.height + EXPIRY_BLOCKS}")

    def effect() -> None:
        _release(books, job)
        # A launch that failed is no mark against the payer.
        if not failed:
            job.stage, job.failure = Stage.FAILED, "the bid expired"
            books.state.standings.edit(job.payer).expiries += 1
            books.mark(job.payer)
        books.post(entry)

    return effect


def expired(books: Books, job: Job) -> bool:
    return books.height > job.height + EXPIRY_BLOCKS


def _open(books: Books, job_id: str) -> Job:
    if job_id not in books.state.jobs:
        raise Unknown("no open job has this id")
    return books.state.jobs[job_id]


def _hosted(books: Books, entry: Entry, job_id: str, *stages: Stage) -> Job:
    job = _open(books, job_id)
    if job.host != entry.record.signer or job.stage not in stages:
        raise Invalid(f"the job is {job.stage} on host {job.host}")
    return job


def _release(books: Books, job: Job) -> None:
    books.count_bid(books.state.jobs.retire(job.id), -1)
    account = books.state.accounts.edit(job.payer)
    account.locked_bids -= job.bid - job.paid
    account.open_locks -= 1
