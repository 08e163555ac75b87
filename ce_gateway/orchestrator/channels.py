"""Trickle routes: finds the process that holds a channel, and serves or relays the request."""

from contextlib import suppress
from functools import lru_cache, partial

from aiohttp import web

from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.orchestrator.segments import Segments, plain
from ce_gateway.orchestrator.state import State
from ce_gateway.proxy.destinations import Purpose
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.headers import RELAY
from ce_gateway.proxy.http1.app_side import UpstreamFailed
from ce_gateway.proxy.http1.pool import Target
from ce_gateway.routing import Router
from ce_gateway.runtime.ids import same_secret
from ce_gateway.sessions.session import Session, SessionEnded, SessionRecord
from ce_gateway.store import StoreUnavailable, Transaction


class _Attached:
    """Keeps a session from going idle. Its end closes the channel, so there is nothing to cut."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def interrupt(self, cause: Exception) -> None:
        if not isinstance(cause, SessionEnded):
            self._exchange.interrupt(cause)


class Channels:
    def __init__(self, state: State, front: Front, router: Router) -> None:
        self._state = state
        self._front = front
        self._operation = router.operation("trickle")
        self._segments = Segments(state.hub)
        base = state.urls.bases[-1]
        self._replica = lru_cache(64)(
            lambda url: Target(f"{url}{base}/ai/trickle", Purpose("replica"), patient=True)
        )

    async def serve(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is `/{channel}` or `/{channel}/{part}`."""
        state = self._state
        name, _, part = path[1:].partition("/")
        relayed = same_secret(request.headers.get(RELAY, ""), state.relay_secret)
        if relayed or (name not in state.hub.channels and name not in state.index.by_channel):
            with suppress(Refusal):
                await state.store.sync()
        exchange = self._front.open(request, "trickle", "", path)
        exchange.flow.session = session = state.index.by_channel.get(name)
        exchange.flow.runner = session.runner if session else None
        return await self._front.serve(
            exchange,
            self._operation,
            partial(self._handle, name=name, part=part, relayed=relayed),
            screened=not relayed,
            awaited=session is not None,
        )

    async def _handle(self, exchange: Exchange, name: str, part: str, relayed: bool) -> None:
        state, attached = self._state, _Attached(exchange)
        session = state.index.by_channel.get(name)
        if session is not None:
            if state.sweeper.cut_off(session):
                raise StoreUnavailable
            session.streams.add(attached)
        try:
            home = _home(session.record, name) if session else state.index.draining_at.get(name)
            if home is not None and home != state.replicas.id:
                if relayed:
                    raise Refusal(503, "the channel is moving; try again", reason="channel_moving")
                if await self._relay(exchange, home, f"/{name}/{part}".rstrip("/")):
                    return
                if session is not None:
                    await self._take_over(session, name, home)
                    if _home(session.record, name) not in (None, state.replicas.id):
                        return await self._handle(exchange, name, part, relayed)
            if (answer := await self._serve_here(exchange, session, name, part)) is not None:
                exchange.answer(answer)
        finally:
            if session is not None:
                session.streams.discard(attached)
                session.active_at = state.clock.now()

    async def _relay(self, exchange: Exchange, home: str, path: str) -> bool:
        """False if that replica is gone."""
        url = self._state.replicas.url_of(home)
        if url is None:
            return False
        exchange.flow.request.path = path
        try:
            proof = f"{RELAY}: {self._state.relay_secret}\r\n"
            response = await exchange.ask(self._replica(url), proof)
        except UpstreamFailed as failure:
            if failure.outcome == "unreachable":
                return False
            raise
        await exchange.relay(response)
        return True

    async def _take_over(self, session: Session, name: str, lost_home: str) -> None:
        def move(tx: Transaction, record: SessionRecord) -> None:
            for channel in record.channels.values():
                if (channel.channel_name, channel.home) == (name, lost_home):
                    channel.home = self._state.replicas.id
                    channel.head = int(tx.get(f"head/{name}") or 0)

        await self._state.sessions.change(session, move)

    async def _serve_here(
        self, exchange: Exchange, session: Session | None, name: str, part: str
    ) -> Response | None:
        state, method = self._state, exchange.request.method
        channel = state.hub.channels.get(name)
        draining = method == "GET" and part not in ("", "next")
        if channel is None or (channel.closed and not draining):
            return plain(400 if (method, part) == ("DELETE", "") else 404, "no such channel")
        allowed = ("GET",) if channel.is_o2r else ("GET", "POST", "DELETE")[not part :]
        if (method, part) == ("POST", ""):
            return plain(200)
        if method not in allowed or (channel.is_o2r and not part):
            return plain(405, "method not allowed", {"Allow": ", ".join(allowed)})
        if not part:
            if session is not None:
                await state.sessions.change(session, partial(_remove, name))
            return plain(200)
        if channel.is_o2r and part != str(channel.head):
            with suppress(Refusal):
                await state.store.sync()
        keep_head = partial(self._keep_head, session, name)
        return await self._segments.serve(exchange, channel, part, keep_head)

    async def _keep_head(self, session: Session | None, name: str, head: int) -> None:
        """Stored before readers see it, so that numbering never goes back. Video outranks that."""

        def write(tx: Transaction) -> None:
            if (kept := tx.get(f"head/{name}")) is not None and head > int(kept):
                tx.put(f"head/{name}", b"%d" % head)

        if session is not None and session.stored and self._state.store.fault is None:
            with suppress(Refusal):
                await self._state.store.transact(write)


def _home(record: SessionRecord, name: str) -> str | None:
    return next((each.home for each in record.channels.values() if each.channel_name == name), None)


def _remove(channel_name: str, tx: Transaction, record: SessionRecord) -> None:
    record.channels = {n: c for n, c in record.channels.items() if c.channel_name != channel_name}
    tx.delete(f"head/{channel_name}")
