"""Usage: painter.py PORT NAME json|sse. An MCP server with a tool that works and one that fails."""

import asyncio
import sys

from mcp.server import MCPServer

port, name, form = sys.argv[1:]
server = MCPServer("painter", log_level="CRITICAL")


@server.tool()
def paint(what: str) -> str:
    if not what:
        raise ValueError("nothing to paint")
    return f"{name} painted {what}"


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
async def slow(seconds: float, works: bool) -> str:
    await asyncio.sleep(seconds)
    if not works:
        raise ValueError("it has failed")
    return "slowly painted"


server.run("streamable-http", port=int(port), json_response=form == "json")
