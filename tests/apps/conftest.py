"""A fleet of stand-in runners behind one address."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from aiohttp import web

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway, load_config
from tests.support.admin import Operator
from tests.support.orchestrator import metric
from tests.support.process import toml
from tests.support.programs import free_port
from tests.support.waiting import eventually

LOCAL = {"orchestrator": {"listen": "127.0.0.1:0"}, "admin": {"listen": "127.0.0.1:0"}}


class Box:
    """A runner that can be killed and started again. `/hold` answers once `let_go` lets it."""

    def __init__(self, name):
        self.name, self.port = name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.seen, self.held, self.most = [], [], 0
        self.handler = None
        self._open, self._runner = 0, None

    def listed(self, capacity=1, **keys):
        return {"url": self.url, "id": self.name, "capacity": capacity, **keys}

    def let_go(self, count=None):
        for gate in self.held[:count]:
            self.held.remove(gate)
            gate.set()

    async def start(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def kill(self):
        if (runner := self._runner) is not None:
            self._runner = None
            for site in list(runner.sites):
                await site.stop()
            for connection in runner.server.connections:
                with suppress(AttributeError):
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request):
        self._open += 1
        self.most, gate = max(self.most, self._open), asyncio.Event()
        try:
            self.seen.append((request.path_qs, await request.read()))
            if self.handler is not None:
                return await self.handler(request)
            if request.path == "/hold":
                self.held.append(gate)
                await gate.wait()
            await asyncio.sleep(float(request.query.get("sleep", 0)))
            return web.Response(text=self.name)
        finally:
            self._open -= 1
            if gate in self.held:
                self.held.remove(gate)


class Front:
    def __init__(self, gateway, http):
        self.gateway, self.http, self.url = gateway, http, gateway.urls["orchestrator"]
        self.operator = Operator.of(gateway, http)

    def send(self, path="/", method="GET", **options):
        """A task that gives the answer, read whole."""

        async def send():
            answer = await self.http.request(method, self.url + path, **options)
            answer.said = (await answer.read()).decode()
            answer.refusal = answer.headers.get("Gateway-Refusal")
            return answer

        call = asyncio.ensure_future(send())
        call.add_done_callback(
            lambda _: call.cancelled() or call.exception()
        )  # Some are left open.
        return call

    async def served_by(self, count, **options):
        return Counter([(await self.send(**options)).said for _ in range(count)])

    async def queued(self, path="/", **options):
        """Like `send`, once the call is in the queue."""
        before, call = self.waiting, self.send(path, **options)
        await eventually(lambda: self.waiting > before or call.done())
        assert not call.done(), call.result().said
        return call

    @property
    def waiting(self):
        lines = self.gateway.orchestrator.fleet.queue.lines.values()
        return sum(len(own) for line in lines for own in line.by_caller.values())

    async def runner(self, name):
        return next(e for e in (await self.operator.get("runners"))["runners"] if e["id"] == name)

    async def becomes(self, name, state):
        async def has_it():
            return (row := await self.runner(name))["state"] == state and row

        return await eventually(has_it)

    async def metric(self, name, **labels):
        return await metric(self.http, self.gateway.urls["admin"], name, **labels)


@pytest.fixture
def boxes(stack):
    async def boxes(names):
        made = [await Box(name).start() for name in names]
        for box in made:
            stack.push_async_callback(box.kill)
        return made

    return boxes


@pytest.fixture
def front(start, http, store_sections):
    """Keywords are those of the one app, `chat`."""

    async def front(runners, *plugins, sections=(), orchestrator=(), **keys):
        settings = {
            **store_sections,
            "orchestrator": {"listen": "127.0.0.1:0", **dict(orchestrator)},
            "apps": {"chat": {"runners": runners, **keys}},
        }
        return Front(await start(settings | dict(sections), plugins), http)

    return front


async def connect(chat, stack):
    """A raw connection to its root."""
    host, port = chat.url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    stack.callback(writer.close)
    return reader, writer


class KeepsVipOut:
    @hookimpl
    def choose_runners(self, runners):
        return [each for each in runners if each.id != "vip"]


@pytest.fixture
def reloading(stack, tmp_path, http):
    """A gateway from a file, with a `reload` that takes its new settings."""
    file = tmp_path / "gateway.toml"

    async def reloading(settings, *plugins):
        file.write_text(toml(LOCAL | settings))
        chat = Front(
            await stack.enter_async_context(Gateway(load_config(file, plugins=plugins))), http
        )

        async def reload(settings):
            file.write_text(toml(LOCAL | settings))
            assert (await chat.gateway.reload()).error == ""

        chat.reload = reload
        return chat

    return reloading
