"""Answers with a listing that many clients share."""

from aiohttp import web

SLICE = 64 << 10


async def send_listing(request: web.BaseRequest, body: bytes) -> web.StreamResponse:
    """In slices, or TLS would encrypt a whole copy for each client that does not read."""
    if len(body) <= SLICE or request.method == "HEAD":
        return web.Response(body=body, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = len(body)
    await response.prepare(request)
    for start in range(0, len(body), SLICE):
        await response.write(memoryview(body)[start : start + SLICE])
    await response.write_eof()
    return response
