import json
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from tests.support.orchestrator import metric
from tests.support.signer import SIGNER
from tests.support.waiting import eventually


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")


def runner(name, age=0, **fields):
    return {"url": f"https://o.test/{name}", "app": "echo", "observed_at": ago(age), **fields}


def entry(*runners, address="https://o.test"):
    return {"address": address, "runners": list(runners)}


def names(listing):
    return [r["url"].rpartition("/")[2] for each in listing for r in each.get("runners", ())]


class Source:
    """`answer` is a JSON value, bytes, a status, or a handler."""

    def __init__(self, app, answer):
        self.path = f"/source{len(app.handlers)}"
        self.url = app.url + self.path
        self.answer = answer
        self.requests = []
        app.handlers[f"{self.path}/discovery"] = self._handle

    async def polled(self, times=2):
        """With two, the first has been taken in."""
        wanted = len(self.requests) + times
        await eventually(lambda: len(self.requests) >= wanted)

    async def _handle(self, request):
        self.requests.append(request)
        if callable(answer := self.answer):
            return await answer(request)
        if isinstance(answer, int):
            return web.Response(status=answer)
        return web.Response(body=answer if isinstance(answer, bytes) else json.dumps(answer))


class Listing:
    def __init__(self, gateway, http, url):
        self.gateway, self.http, self.url = gateway, http, url

    async def get(self, query=""):
        return await self.http.get(self.url + query)

    async def read(self, query=""):
        response = await self.get(query)
        assert response.status == 200, await response.text()
        return await response.json()

    async def unavailable(self):
        return (await self.get()).status == 503

    async def shows(self, *expected):
        """Wait until these runners are listed, in this order."""

        async def probe():
            listing = await (await self.get()).json()
            return isinstance(listing, list) and names(listing) == list(expected) and [listing]

        return (await eventually(probe))[0]

    async def metric(self, name, **labels):
        return await metric(self.http, self.gateway.urls["admin"], name, **labels)


@pytest.fixture
def source(app):
    return lambda answer: Source(app, answer)


@pytest.fixture
def discovery(start, http):
    async def discovery(*sources, plugins=(), **settings):
        defaults = {
            "listen": "127.0.0.1:0",
            "nodes": [each.url for each in sources],
            "grants": ["127.0.0.1"],
            "refresh_interval": "50ms",
        }
        gateway = await start({"discovery": defaults | settings}, plugins)
        return Listing(gateway, http, f"{gateway.urls['discovery']}/discovery")

    return discovery


@pytest.fixture
def finder(start, http):
    async def finder(*sources, plugins=(), **settings):
        defaults = {
            "orchestrators": [each.url for each in sources],
            "discovery_grants": ["127.0.0.1"],
            "discovery_refresh_interval": "50ms",
        }
        gateway = await start(SIGNER | {"signer": SIGNER["signer"] | defaults | settings}, plugins)
        return Listing(gateway, http, f"{gateway.urls['signer']}/discover-orchestrators")

    return finder
