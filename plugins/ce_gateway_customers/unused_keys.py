"""Links a wallet to the keys that the gateway made for it, in case an answer with one was lost.

Each function runs inside a transaction.
"""

from ce_gateway.payments import balance_of
from ce_gateway.store import Transaction
from ce_gateway_customers import records
from ce_gateway_customers.records import RAIL, Customer

SPACE = "customer_wallet"
MAX_A_WALLET = 16
#: Rails on which a payer is one buyer. On tickets it is a signer, whose users share that name.
WALLET_RAILS = ("x402", "credits")


def of(tx: Transaction, wallet: str) -> list[Customer]:
    """In the order in which they are recovered. A key that has paid for a call has arrived."""
    unused = []
    for line in (tx.get(f"{SPACE}/{wallet}") or b"").decode().splitlines():
        customer_id, digest = line.split()
        customer = records.find(tx, customer_id)
        balance = balance_of(tx, RAIL, customer_id)
        # A key that the operator has revoked or replaced is no longer the wallet's to recover.
        is_as_bought = [key.digest for key in customer.keys] == [digest] and not customer.is_barred
        if is_as_bought and not (balance.charged or balance.holds):
            unused.append(customer)
    return unused


def save(tx: Transaction, wallet: str, unused: list[Customer]) -> None:
    lines = (f"{each.id} {each.keys[0].digest}" for each in unused[:MAX_A_WALLET])
    tx.put(f"{SPACE}/{wallet}", "\n".join(lines).encode())
