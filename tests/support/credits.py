"""A payer of CE credits that signs its own receipts."""

from dataclasses import dataclass

from ce_gateway_credits.identity import Identity, receipt_message

CREDIT = 10**18
#: At `section`'s rate: one credit for a call, or for each second.
FIXED = {"price": 0.01, "unit": "fixed"}
LIVE = {"price": 36, "unit": "hour"}


def section(node, **settings):
    """[credits] for a host that uses this node."""
    return {
        "node_url": node.url,
        "node_token_file": str(node.token_file),
        "credits_per_usd": "100",
        "poll_interval": "50ms",
        **settings,
    }


@dataclass
class Channel:
    id: str
    host: str
    key: Identity

    @classmethod
    async def open(cls, payer, host, credits=10, **fields):
        """It is usable from the next block."""
        body = {"host": host.id, "capacity": str(credits * CREDIT), **fields}
        key = Identity((payer.data_dir / "identity" / "node.key").read_bytes())
        return cls((await payer.post("/channels/open", body))["channel_id"], host.id, key)

    def receipt(self, credits, **more):
        """Headers for a cumulative of this many credits. `Manifest=` adds CE-Manifest."""
        cumulative = int(credits * CREDIT)
        message = receipt_message(bytes.fromhex(self.id), bytes.fromhex(self.host), cumulative)
        return {
            "CE-Channel": self.id,
            "CE-Cumulative": str(cumulative),
            "CE-Payer-Sig": self.key.sign(message).hex(),
            **{f"CE-{name}": str(value) for name, value in more.items()},
        }


async def payouts(node):
    """The gross amounts of the channel closes that have paid this node."""
    rows, page = [], await node.get(f"/transactions/{node.id}?limit=500")
    while page:
        rows += page
        page = await node.get(f"/transactions/{node.id}?limit=500&before={page[-1]['height']}")
    return [int(row["amount"]) for row in rows if row["kind"] == "ChannelClose"]
