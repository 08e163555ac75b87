"""What `ce-gateway chain status` shows. Wei are strings, since JSON readers round large numbers."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.table import Table

from ce_gateway.commands import read_store
from ce_gateway.gateway import Config
from ce_gateway.money import decimal_text
from ce_gateway_tickets.chain.interface import Chain
from ce_gateway_tickets.chain.rate import RateUnavailable
from ce_gateway_tickets.commands.connection import connected, ether, keys_of
from ce_gateway_tickets.protocol.keys import checksummed
from ce_gateway_tickets.recipient.winners import OPEN_STATES, Winner, Winners, decode_winner
from ce_gateway_tickets.settings import TicketSettings

MAX_ROWS = 20


async def gather(config: Config) -> dict[str, Any]:
    addresses = {role: key.address for role, key in keys_of(config).items()}
    tickets = config.section(TicketSettings)
    if tickets and tickets.recipient:
        addresses["recipient"] = tickets.recipient
    async with connected(config, *addresses.values()) as (chain, rate):
        head = chain.head()
        wei_per_usd = None
        await rate.refresh()
        with suppress(RateUnavailable):
            wei_per_usd = decimal_text(rate.wei_per_usd(), 6)
        accounts = [await _account(chain, *each) for each in addresses.items()]
        spaces = Winners(chain.name)
    stored = await read_store(config, spaces.open_space, spaces.settled_space) if tickets else {}
    winners = list(map(decode_winner, stored.values()))
    winners.sort(key=lambda winner: (winner.state not in OPEN_STATES, -winner.won_at))
    unsettled = [winner for winner in winners if winner.state in OPEN_STATES]
    return {
        "chain": chain.name,
        "block": head.block,
        "round": head.current_round,
        "wei_per_usd": wei_per_usd,
        "accounts": accounts,
        "unredeemed": str(sum(winner.ticket.params.face_value for winner in unsettled)),
        "winners": [_winner(winner) for winner in winners],
    }


async def _account(chain: Chain, role: str, address: bytes) -> dict[str, object]:
    funds = await chain.read_funds(address, address)
    return {
        "role": role,
        "address": checksummed(address),
        "active": address in chain.head().active,
        "registered": address not in chain.head().unregistered,
        "wallet": str(await chain.balance(address)),
        "deposit": str(funds.deposit),
        "reserve": str(funds.reserve),
        "withdraw_round": funds.withdraw_round,
        "fees": str(await chain.earned_fees(address)),
    }


def _winner(winner: Winner) -> dict[str, object]:
    """Without the rand, which is a secret until the ticket is redeemed."""
    params = winner.ticket.params
    return {
        "ticket": f"0x{winner.ticket.hash.hex()}",
        "payer": checksummed(winner.ticket.sender),
        "won_at": datetime.fromtimestamp(winner.won_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "state": winner.state,
        "face_value": str(params.face_value),
        "paid": str(winner.paid),
        "creation_round": params.creation_round,
        "redeemable_from_block": params.expiration_block,
        "transaction": f"0x{winner.attempts[-1].hash.hex()}" if winner.attempts else None,
        "note": winner.note,
    }


def show(statement: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    rate = statement["wei_per_usd"]
    console.print(
        f"Chain {statement['chain']}{' (play money)' if statement['chain'] == 'dev' else ''}: "
        f"block {statement['block']}, round {statement['round']}, "
        + (f"{rate} wei per USD" if rate else "no current USD rate"),
        soft_wrap=True,
    )
    for account in statement["accounts"]:
        standing = "in the active set" if account["active"] else "not in the active set"
        if account["active"] and not account["registered"]:
            standing += ", but not registered"
        console.print(f"\n{account['role']}: {account['address']}, {standing}", soft_wrap=True)
        for name in ("wallet", "deposit", "reserve", "fees"):
            console.print(f"  {name:<8} {ether(int(account[name]))}")
        if account["withdraw_round"]:
            console.print(f"  can be withdrawn from round {account['withdraw_round']}")
    winners = statement["winners"]
    console.print(f"\nWinners: {len(winners)}, {ether(int(statement['unredeemed']))} unredeemed")
    if winners:
        more = "more with --json" if len(winners) > MAX_ROWS else None
        table = Table("ticket", "payer", "face value", "state", "", box=None, caption=more)
        for each in winners[:MAX_ROWS]:
            face_value = ether(int(each["face_value"]))
            cells = each["ticket"][:10], each["payer"][:10], face_value, each["state"]
            table.add_row(*cells, _detail(each, statement["block"]))
        console.print(table)


def _detail(winner: dict[str, Any], block: int) -> str:
    if winner["state"] in ("confirmed", "used"):
        return f"paid {ether(int(winner['paid']))}"
    blocks = winner["redeemable_from_block"] - block
    return f"due in {blocks} blocks" if blocks > 0 else str(winner["note"])
