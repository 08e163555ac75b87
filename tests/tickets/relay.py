"""Stands between a gateway and its node, to count its calls and to fail them."""

from aiohttp import web


class Relay:
    def __init__(self, node_url, http):
        self.calls = []
        self.down = False
        #: By method: `async def(request, forward)` that returns the reply in the node's place.
        self.intercept = {}
        self._node_url = node_url
        self._http = http

    def sent(self):
        return [
            call["params"][0] for call in self.calls if call["method"] == "eth_sendRawTransaction"
        ]

    async def handle(self, request):
        call = await request.json()
        if self.down:
            request.transport.abort()
            return web.Response()
        self.calls.append(call)

        async def forward():
            return await (await self._http.post(self._node_url, json=call)).json()

        intercept = self.intercept.get(call["method"])
        reply = await (intercept(call, forward) if intercept else forward())
        return reply if isinstance(reply, web.Response) else web.json_response(reply)
