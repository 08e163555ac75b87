"""A stand-in for the public CE node, and ways to see what a seller makes of it."""

import os

from aiohttp import web

from ce_gateway_credits.identity import Identity
from tests.support.credits import CREDIT, Channel
from tests.support.waiting import eventually


class CarelessNode:
    """A node with the public one's habits: it answers 202 to any close, and may then drop it."""

    def __init__(self, folder):
        self.id, self.height, self.down = "ee" * 32, 5, False
        self.channels, self.rows, self.closes = {}, [], []
        self.polls, self.status, self.close_status = 0, {}, 202
        self.token_file = folder / "api.token"
        self.token_file.write_bytes(b"\xef\xbb\xbfright\r\n")
        self.application = web.Application()
        self.application.router.add_route("*", "/{path:.*}", self.handle)

    def open(self, credits, channel=None):
        channel = channel or Channel(os.urandom(32).hex(), self.id, Identity(os.urandom(32)))
        self.channels[channel.id] = {
            "channel_id": channel.id,
            "payer": channel.key.id.hex(),
            "host": self.id,
            "capacity": str(credits * CREDIT),
            "expiry_height": self.height + 100,
        }
        return channel

    def end(self, channel, paid=None):
        self.height += 1
        del self.channels[channel.id]
        if paid:
            self.record("ChannelClose", paid * CREDIT)

    def record(self, kind, amount):
        row = {"tx_id": os.urandom(32).hex(), "height": self.height, "kind": kind}
        self.rows.insert(0, row | {"amount": str(amount), "direction": "in"})

    async def advance(self, blocks):
        """Add blocks at once, and give a seller some polls in which to act on them."""
        self.height += blocks
        enough = self.polls + 4
        await eventually(lambda: self.polls >= enough)

    async def handle(self, request):
        if self.down:
            return web.Response(status=503)
        if request.method == "POST" and request.headers["Authorization"] != "Bearer right":
            return web.Response(status=401)
        match request.path.split("/")[1:]:
            case ["status"]:
                status = {"node_id": self.id, "height": self.height, "free": "0"}
                return web.json_response(status | self.status)
            case ["channels"]:
                self.polls += 1
                return web.json_response(list(self.channels.values()))
            case ["channels", "receipt"]:
                return web.json_response({"payer_sig": "00" * 64})
            case ["channels", _, "close"]:
                self.closes.append((await request.json())["cumulative"])
                return web.json_response({"status": "submitted"}, status=self.close_status)
            case ["transactions", _]:
                before = int(request.query.get("before", 10**9))
                return web.json_response([r for r in self.rows if r["height"] < before][:500])


async def reason(request):
    return (await (await request).json()).get("reason")


def ended(seller, outcome):
    return seller.metric("credit_channel_closes_total", outcome=outcome)


async def buried(node, seller, outcome):
    """Add blocks until the seller has counted a channel's end."""

    async def counted():
        node.height += 1
        return await ended(seller, outcome)

    await eventually(counted)
