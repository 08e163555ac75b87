"""A service on loopback that takes Apprise's notices."""

import asyncio

import pytest
from aiohttp import web

from ce_gateway.testing import serving
from tests.support.waiting import eventually

TOKEN = "t0ken-of-the-inbox"


class Inbox:
    def __init__(self):
        self.bodies, self.tries, self.refuses = [], 0, 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    @property
    def sections(self):
        return {"notify": {"urls": self.url, "delay": "200ms", "spacing": "100ms"}}

    async def take(self, request):
        self.tries += 1
        await self.is_open.wait()
        if self.tries <= self.refuses:
            raise web.HTTPInternalServerError
        self.bodies.append((await request.json())["message"])
        return web.Response()

    async def gets(self, count):
        """The last of exactly so many notices, with time for one too many to come."""
        await eventually(lambda: len(self.bodies) >= count, within=30)
        await asyncio.sleep(0.5)
        assert len(self.bodies) == count, self.bodies
        return self.bodies[-1] if count else None


@pytest.fixture
async def inbox(stack):
    inbox, app = Inbox(), web.Application()
    app.router.add_post(f"/{TOKEN}", inbox.take)
    inbox.url = (await stack.enter_async_context(serving(app))).replace("http", "json")
    inbox.url += f"/{TOKEN}"
    return inbox
