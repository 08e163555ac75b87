"""What applying a record leaves behind, for the node's database and its event streams."""

from typing import NamedTuple

from msgspec import Struct

from ce_gateway_node.ledger.state import Standing


class Leg(NamedTuple):
    """A transaction as one node sees it."""

    node: str
    direction: str
    counterparty: str | None = None


class Transaction(Struct):
    """A record that has entered a block, with its legs."""

    position: int
    id: str
    height: int
    origin: str
    kind: str
    amount: int
    legs: tuple[Leg, ...]


class Block(Struct):
    """A block that has been sealed."""

    position: int
    index: int
    hash: str
    prev_hash: str
    timestamp: int
    miner: str
    tx_count: int


class StandingChange(Struct):
    """A node's standing after a transaction."""

    node: str
    standing: Standing


Fact = Transaction | Block | StandingChange


def between(payer: str, payee: str) -> tuple[Leg, ...]:
    if payer == payee:
        return (Leg(payer, "self", payer),)
    return Leg(payer, "out", payee), Leg(payee, "in", payer)
