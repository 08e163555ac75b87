"""The ledger's rules: a pure state machine over the log's records.

The log fixes the order for good, so a valid transaction takes effect as soon as it is read, and the
next is judged against it. A seal only closes the open block, which gives its transactions a height.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

from ce_gateway_node.ledger import channels, jobs, signals
from ce_gateway_node.ledger import records as r
from ce_gateway_node.ledger.facts import Block, Leg, between
from ce_gateway_node.ledger.ledger import Effect, Ledger
from ce_gateway_node.ledger.records import Entry, Invalid
from ce_gateway_node.ledger.state import ChainState, NetworkState

FIRST_REWARD = 1000 * 10**18
HALVING_BLOCKS = 210_000
UNBOND_BLOCKS = 2016
MAX_BLOCK_TRANSACTIONS = 50_000


class BlockFull(Invalid):
    pass


def founded(entry: Entry) -> NetworkState:
    """The state of a new network. Its id is the id of its first record."""
    genesis = entry.record.body
    if not isinstance(genesis, r.Genesis):
        raise Invalid("the network has no first record yet")
    slot = entry.time_ms // genesis.block_ms - 1
    return NetworkState(
        ChainState(entry.id, genesis.block_ms, genesis.burn_bps, hash=entry.id, slot=slot)
    )


def check(ledger: Ledger, entry: Entry) -> Effect:
    """Judge a record against everything before it. Raises `Invalid`, and changes nothing."""
    body = entry.record.body
    if ledger.state.chain.pending >= MAX_BLOCK_TRANSACTIONS - 1 and type(body) in _TRANSACTIONS:
        raise BlockFull(f"this block has its {MAX_BLOCK_TRANSACTIONS} transactions; try the next")
    return _RULES[type(body)](ledger, entry, body)


def apply(ledger: Ledger, entry: Entry) -> None:
    """Raises `Invalid` for a record that is skipped."""
    record, accounts = entry.record, ledger.state.accounts
    if record.nonce <= accounts.view(record.signer).nonce:
        raise Invalid("the record's nonce is spent")
    # Spent even if the record is refused, or a copy of it could succeed later.
    accounts.edit(record.signer).nonce = record.nonce
    check(ledger, entry)()


def _seal(ledger: Ledger, entry: Entry, seal: r.Seal) -> Effect:
    state, chain, miner = ledger.state, ledger.state.chain, entry.record.signer
    if seal.slot != entry.time_ms // chain.block_ms:
        raise Invalid("the seal reached the log outside its slot")
    if seal.slot <= chain.slot:
        raise Invalid("the slot is sealed already")

    def effect() -> None:
        height = ledger.height
        if reward := FIRST_REWARD >> (height // HALVING_BLOCKS):
            state.accounts.edit(miner).balance += reward
            chain.emitted += reward
            ledger.add_transaction(entry, reward, Leg(miner, "in"), kind="UptimeReward")
        for channel in list(state.ending):
            state.ending.retire(channel)
        for host in [host for host, freed in state.unbonding.items() if freed <= height]:
            state.unbonding.retire(host)
            state.accounts.edit(host).bond = 0
        hash_ = sha256((chain.hash + chain.digest + entry.id).encode()).hexdigest()
        seconds = entry.time_ms // 1000
        ledger.facts.append(
            Block(entry.position, height, hash_, chain.hash, seconds, miner, chain.pending)
        )
        chain.height, chain.hash, chain.slot = height, hash_, seal.slot
        chain.pending, chain.digest = 0, ""

    return effect


def _transfer(ledger: Ledger, entry: Entry, transfer: r.Transfer) -> Effect:
    sender, amount = entry.record.signer, transfer.amount
    if not amount:
        raise Invalid("amount must be more than zero")
    ledger.require_free(sender, "amount", amount)

    def effect() -> None:
        ledger.state.accounts.edit(sender).balance -= amount
        ledger.state.accounts.edit(transfer.to).balance += amount
        ledger.add_transaction(entry, amount, *between(sender, transfer.to))

    return effect


def _bond(ledger: Ledger, entry: Entry, bond: r.HostBond) -> Effect:
    state, host = ledger.state, entry.record.signer
    if not bond.amount:
        raise Invalid("amount must be more than zero")
    ledger.require_free(host, "amount", bond.amount)

    def effect() -> None:
        state.accounts.edit(host).bond += bond.amount
        if host in state.unbonding:
            state.unbonding.retire(host)
        ledger.add_transaction(entry, bond.amount)

    return effect


def _unbond(ledger: Ledger, entry: Entry, _: r.HostUnbond) -> Effect:
    state, host = ledger.state, entry.record.signer
    if not state.accounts.view(host).bond:
        raise Invalid("this node has no bond")
    if host in state.unbonding:
        raise Invalid(f"the bond is already due to be freed at height {state.unbonding[host]}")

    def effect() -> None:
        state.unbonding.put(host, ledger.height + UNBOND_BLOCKS)
        ledger.add_transaction(entry)

    return effect


def _revoke(ledger: Ledger, entry: Entry, revocation: r.RevokeCapability) -> Effect:
    if revocation.nonce >> 64:
        raise Invalid("nonce must be below 2^64")

    def effect() -> None:
        ledger.state.revoked.put(f"{entry.record.signer}:{revocation.nonce}", True)
        ledger.add_transaction(entry)

    return effect


def _refound(ledger: Ledger, entry: Entry, _: r.Genesis) -> Effect:
    raise Invalid("the network is founded already")


def _message(ledger: Ledger, entry: Entry, _: r.Body) -> Effect:
    return lambda: None


_Rule = Callable[[Ledger, Entry, Any], Effect]
_TRANSACTIONS: dict[type[r.Body], _Rule] = {
    r.Transfer: _transfer,
    r.JobBid: jobs.bid,
    r.JobSettle: jobs.settle,
    r.JobExpire: jobs.expire,
    r.Heartbeat: jobs.heartbeat,
    r.ChannelOpen: channels.open_,
    r.ChannelClose: channels.close,
    r.ChannelExpire: channels.expire,
    r.RevokeCapability: _revoke,
    r.HostBond: _bond,
    r.HostUnbond: _unbond,
}
_RULES: dict[type[r.Body], _Rule] = {
    **_TRANSACTIONS,
    r.Genesis: _refound,
    r.Seal: _seal,
    r.JobClaim: jobs.claim,
    r.JobStart: jobs.start,
    r.JobEnd: jobs.end,
    r.JobWithdraw: jobs.withdraw,
    r.Signal: signals.receive,
    r.Kill: _message,
    r.KillReply: _message,
}
