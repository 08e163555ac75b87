"""Blocked addresses and payers, over the admin API."""

import logging
from collections.abc import Mapping
from functools import partial

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.routing import Router, json_response, pages, parse_json, read_body
from ce_gateway.routing.blocks import KINDS
from ce_gateway.routing.listing import LISTING, Listing

log = logging.getLogger(__name__)


class BlockRoutes:
    def __init__(self, gateway: Gateway, api: Router) -> None:
        self._gateway, self._blocks = gateway, gateway.proxy.blocks
        api.add("GET", "/api/blocks", self.list_blocks)
        api.add("POST", "/api/blocks", self.block)
        api.add("DELETE", "/api/blocks", self.unblock)

    async def list_blocks(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, *LISTING)
        every = sorted(self._blocks.all.items())
        rows = ({"kind": kind, "value": value, "since": since} for (kind, value), since in every)
        listing = Listing(request, partial(self._gateway.payers.name, field="value"))
        return json_response(await listing.page("blocks", rows))

    async def block(self, request: web.BaseRequest) -> web.Response:
        return await self._change(parse_json(await read_body(request)), True)

    async def unblock(self, request: web.BaseRequest) -> web.Response:
        return await self._change(request.query, False)

    async def _change(self, given: object, blocked: bool) -> web.Response:
        fields = list(given.items()) if isinstance(given, Mapping) else []
        try:
            if len(fields) != 1 or fields[0][0] not in KINDS or not isinstance(fields[0][1], str):
                raise ValueError('give either "address" or "payer", as text')
            kind, value = fields[0]
            if kind == "payer" and not self._blocks.has_payer(value.strip()):
                value = await self._gateway.payers.find(value)
            value = await self._blocks.change(kind, value, blocked)
        except ValueError as error:
            raise Refusal(400, str(error), reason="bad_block") from None
        log.info("the operator %s %s %s", "blocked" if blocked else "unblocked", kind, value)
        done = {"kind": kind, "value": value, "blocked": blocked}
        await self._gateway.payers.name([done] if kind == "payer" else [], "value")
        return json_response(done)
