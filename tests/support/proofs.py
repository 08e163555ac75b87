"""What rails say of the proofs that they verify."""

import time


def lifetimes(seller):
    """A list that gets the seconds that each proof has left, once this seller has verified it."""

    async def noted(*arguments):
        if (sale := await verify(*arguments)) is not None:
            found.append(sale.expires_at - time.time())
        return sale

    sales, found = seller.gateway.orchestrator.calls.sales, []
    verify, sales.verify = sales.verify, noted
    return found
