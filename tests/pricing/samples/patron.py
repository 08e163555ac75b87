"""Usage: patron.py URL KEY. The official MCP client, with a session and with none."""

import asyncio
import json
import sys

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

CALLS = [
    ("paint", {"what": "a cat"}),
    ("paint", {"what": ""}),
    ("add", {"a": 2, "b": 3}),
    ("no_such_tool", {}),
    ("paint", {"what": "a dog"}),
]


async def visit(url, key, mode):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        said = [len((await client.list_tools()).tools)]
        for call in CALLS:
            result = await client.call_tool(*call)
            said.append(None if result.is_error else result.content[0].text)
        return said


print(json.dumps([asyncio.run(visit(*sys.argv[1:], mode)) for mode in ("legacy", "auto")]))
