"""The routes for news: signals, the atlas, and the three streams."""

from functools import partial

from aiohttp import web
from msgspec import Raw, Struct

from ce_gateway import Refusal
from ce_gateway.routing import Router, json_response, read_json
from ce_gateway_credits.values import parse_hex
from ce_gateway_node.api.access import cors
from ce_gateway_node.api.fields import field, hex_id
from ce_gateway_node.api.streams import Streams
from ce_gateway_node.ledger.records import MAX_PAYLOAD, Capabilities
from ce_gateway_node.ledger.signals import signal_id
from ce_gateway_node.node import Node
from ce_gateway_node.replication import queries

LISTED_SIGNALS = 100


class _Signal(Struct):
    to: str
    payload_hex: str | None = None
    capabilities: Capabilities | None = None
    burn_tx_id_hex: str | None = None


class SignalsApi:
    """The routes for signals, the atlas and the streams."""

    def __init__(self, node: Node, streams: Streams, router: Router) -> None:
        self._node = node
        self._streams = streams
        router.add("GET", "/atlas", self.atlas)
        router.add("GET", "/signals", self.list_signals)
        router.add("POST", "/signals/send", self.send_signal)
        router.add("GET", "/signals/stream", self.stream_signals)
        router.add("GET", "/blocks/stream", self.stream_blocks)
        router.add("GET", "/transactions/stream", self.stream_transactions)

    async def atlas(self, request: web.BaseRequest) -> web.Response:
        return json_response(
            [
                {
                    "node_id": id_,
                    "cpu_cores": peer.cpu_cores,
                    "mem_mb": peer.mem_mb,
                    "running_jobs": peer.running_jobs,
                    "last_seen_secs": peer.seen_ms // 1000,
                    "tags": peer.tags,
                }
                for id_, peer in self._node.state.peers.items()
                if peer.seen_ms and id_ != self._node.id
            ]
        )

    async def list_signals(self, request: web.BaseRequest) -> web.Response:
        signals = await self._node.database.read(partial(queries.last_signals, LISTED_SIGNALS))
        return json_response([Raw(each) for each in signals])

    async def send_signal(self, request: web.BaseRequest) -> web.Response:
        asked = await read_json(request, _Signal)
        to = None if asked.to.lower() == "broadcast" else hex_id("to", asked.to)
        payload = field("payload_hex", parse_hex, asked.payload_hex or "")
        if len(payload) > MAX_PAYLOAD:
            text = f"payload_hex: a payload is at most {MAX_PAYLOAD} bytes"
            raise Refusal(400, text, reason="bad_field")
        burn = hex_id("burn_tx_id_hex", asked.burn_tx_id_hex) if asked.burn_tx_id_hex else None
        # The follower lets any signal past its limit, for the sake of announcements.
        self._node.follower.require_room()
        signal = await self._node.signal(asked.capabilities or [], to, payload, burn)
        return json_response({"id": signal_id(self._node.id, signal), "nonce": signal.nonce}, 202)

    async def stream_signals(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._streams.serve("signals", request, cors(request))

    async def stream_blocks(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._streams.serve("blocks", request, cors(request))

    async def stream_transactions(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._streams.serve("transactions", request, cors(request))
