"""Blocked addresses and payers, over the admin API."""

import logging
from collections.abc import Mapping

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.routing import Router, json_response, pages, parse_json, read_body
from ce_gateway.routing.blocks import KINDS, Blocks

log = logging.getLogger(__name__)


class BlockRoutes:
    def __init__(self, blocks: Blocks, api: Router) -> None:
        self._blocks = blocks
        api.add("GET", "/api/blocks", self.list_blocks)
        api.add("POST", "/api/blocks", self.block)
        api.add("DELETE", "/api/blocks", self.unblock)

    async def list_blocks(self, request: web.BaseRequest) -> web.Response:
        pages.require_known(request, "limit", "next")
        shown, more = pages.page(request, sorted(self._blocks.all.items()))
        blocks = [{"kind": kind, "value": value, "since": since} for (kind, value), since in shown]
        return json_response({"blocks": blocks, "next": more})

    async def block(self, request: web.BaseRequest) -> web.Response:
        return await self._change(parse_json(await read_body(request)), True)

    async def unblock(self, request: web.BaseRequest) -> web.Response:
        return await self._change(request.query, False)

    async def _change(self, given: object, blocked: bool) -> web.Response:
        fields = list(given.items()) if isinstance(given, Mapping) else []
        try:
            if len(fields) != 1 or fields[0][0] not in KINDS or not isinstance(fields[0][1], str):
                raise ValueError('give either "address" or "payer", as text')
            kind, value = fields[0][0], await self._blocks.change(*fields[0], blocked)
        except ValueError as error:
            raise Refusal(400, str(error), reason="bad_block") from None
        log.info("the operator %s %s %s", "blocked" if blocked else "unblocked", kind, value)
        return json_response({"kind": kind, "value": value, "blocked": blocked})
