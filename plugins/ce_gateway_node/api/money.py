"""The routes for money: status, transfers, history, channels and the bond."""

from functools import partial

from aiohttp import web
from msgspec import Struct

from ce_gateway.routing import Router, json_response, read_json
from ce_gateway_node.api import fields
from ce_gateway_node.api.fields import Amount, amount, hex_id
from ce_gateway_node.identity import receipt_message
from ce_gateway_node.ledger import records as r
from ce_gateway_node.node import Node
from ce_gateway_node.replication import queries

DEFAULT_PAGE, MAX_PAGE = 100, 500


class _Transfer(Struct):
    to: str
    amount: Amount


class _Opening(Struct):
    host: str
    capacity: Amount
    expiry_height: r.Count | None = None


class _Receipt(Struct):
    channel_id: str
    host: str
    cumulative: Amount


class _Closing(Struct):
    cumulative: Amount
    payer_sig: str


class _Bond(Struct):
    amount: Amount


class _Revocation(Struct):
    nonce: int | str


async def created(node: Node, request: web.BaseRequest, name: str, body: r.AnyBody) -> web.Response:
    return json_response({name: await node.submit(body, fields.attempt(request, body))}, 201)


async def submitted(node: Node, request: web.BaseRequest, body: r.AnyBody) -> web.Response:
    await node.submit(body, fields.attempt(request, body))
    return json_response({"status": "submitted"}, 202)


class MoneyApi:
    """The routes that read the ledger and move credits."""

    def __init__(self, node: Node, router: Router) -> None:
        self._node = node
        router.add("POST", "/transfer", self.transfer)
        router.add("GET", "/health", self.health)
        router.add("GET", "/status", self.node_status)
        router.add("GET", "/beacon", self.beacon)
        router.add("GET", "/history/{node_id}", self.history)
        router.add("GET", "/transactions/{node_id}", self.transactions)
        router.add("GET", "/channels", self.list_channels)
        router.add("POST", "/channels/open", self.open_channel)
        router.add("POST", "/channels/receipt", self.sign_receipt)
        router.add("POST", "/channels/{channel_id}/close", self.close_channel)
        router.add("POST", "/channels/{channel_id}/expire", self.expire_channel)
        router.add("POST", "/capabilities/revoke", self.revoke_grant)
        router.add("POST", "/bond", self.bond)
        router.add("POST", "/unbond", self.unbond)

    async def health(self, request: web.BaseRequest) -> web.Response:
        return web.Response(text="ok")

    async def node_status(self, request: web.BaseRequest) -> web.Response:
        state, me = self._node.state, self._node.id
        account = state.accounts.view(me)
        chain = state.chain
        amounts = {
            "balance": account.balance,
            "circulating_supply": chain.emitted - chain.burned,
            "burned_total": chain.burned,
            "bond": account.bond,
            "weight": min(account.bond, state.standings.view(me).earned),
            "free": account.free,
            "locked_channels": account.locked_channels,
            "locked_bond": account.bond,
        }
        head = {"node_id": me, "height": chain.height, "difficulty": 0}
        head |= {"burn_bps": chain.burn_bps, "block_ms": chain.block_ms}
        return json_response(head | {name: str(value) for name, value in amounts.items()})

    async def beacon(self, request: web.BaseRequest) -> web.Response:
        chain = self._node.state.chain
        return json_response({"height": chain.height, "hash": chain.hash})

    async def transfer(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Transfer)
        transfer = r.Transfer(hex_id("to", asked.to), amount("amount", asked.amount))
        return await created(self._node, request, "tx_id", transfer)

    async def history(self, request: web.BaseRequest, node_id: str) -> web.Response:
        query = partial(queries.standing, hex_id("node_id", node_id), self._node.state.chain.height)
        return json_response(await self._node.database.read(query))

    async def transactions(self, request: web.BaseRequest, node_id: str) -> web.Response:
        tip = self._node.state.chain.height
        limit = min(max(fields.query_number(request, "limit", DEFAULT_PAGE), 1), MAX_PAGE)
        highest = min(fields.query_number(request, "before", tip + 1) - 1, tip)
        query = partial(queries.page, hex_id("node_id", node_id), highest, limit)
        return json_response(await self._node.database.read(query))

    async def list_channels(self, request: web.BaseRequest) -> web.Response:
        state = self._node.state
        # A channel leaves the list in the block that lists its close, so a host that sees it gone
        # can tell at once whether it was paid.
        return json_response(
            [
                {
                    "channel_id": id_,
                    "payer": channel.payer,
                    "host": channel.host,
                    "capacity": str(channel.capacity),
                    "expiry_height": channel.expiry_height,
                }
                for id_, channel in (state.channels | state.ending).items()
            ]
        )

    async def open_channel(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Opening)
        host = hex_id("host", asked.host)
        capacity = amount("capacity", asked.capacity)
        opening = r.ChannelOpen(host, capacity, asked.expiry_height or 0)
        return await created(self._node, request, "channel_id", opening)

    async def sign_receipt(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Receipt)
        channel, host = hex_id("channel_id", asked.channel_id), hex_id("host", asked.host)
        cumulative = amount("cumulative", asked.cumulative)
        signature = self._node.identity.sign(receipt_message(channel, host, cumulative))
        return json_response(
            {"channel_id": channel, "cumulative": str(cumulative), "payer_sig": signature.hex()}
        )

    async def close_channel(self, request: web.BaseRequest, channel_id: str) -> web.Response:
        asked = await read_json(request, _Closing)
        closing = r.ChannelClose(
            hex_id("channel_id", channel_id),
            amount("cumulative", asked.cumulative),
            hex_id("payer_sig", asked.payer_sig, 64),
        )
        return await submitted(self._node, request, closing)

    async def expire_channel(self, request: web.BaseRequest, channel_id: str) -> web.Response:
        expiry = r.ChannelExpire(hex_id("channel_id", channel_id))
        return await submitted(self._node, request, expiry)

    async def revoke_grant(self, request: web.BaseRequest) -> web.Response:
        nonce = amount("nonce", (await read_json(request, _Revocation)).nonce)
        return await created(self._node, request, "tx_id", r.RevokeCapability(nonce))

    async def bond(self, request: web.BaseRequest) -> web.Response:
        bond = r.HostBond(amount("amount", (await read_json(request, _Bond)).amount))
        return await created(self._node, request, "tx_id", bond)

    async def unbond(self, request: web.BaseRequest) -> web.Response:
        return await created(self._node, request, "tx_id", r.HostUnbond())
