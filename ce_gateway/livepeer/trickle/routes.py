"""Trickle routes: finds the process that holds a channel, and serves or relays the request."""

from contextlib import suppress
from functools import lru_cache, partial

from aiohttp import web

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.target import Target
from ce_gateway.errors import Refusal
from ce_gateway.flow import Response
from ce_gateway.livepeer.session import Session, SessionEnded, SessionRecord
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.livepeer.trickle.segments import Segments, plain
from ce_gateway.proxy.exchange import Exchange
from ce_gateway.proxy.front import Front
from ce_gateway.proxy.headers import RELAY
from ce_gateway.proxy.sides import ClientSide, UpstreamFailed
from ce_gateway.routing import Router
from ce_gateway.runtime.ids import same_secret
from ce_gateway.store import StoreUnavailable, Transaction


class _Attached:
    """Keeps a session from going idle. Its end closes the channel, so there is nothing to cut."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def interrupt(self, cause: Exception) -> None:
        if not isinstance(cause, SessionEnded):
            self._exchange.interrupt(cause)


class TrickleRoutes:
    def __init__(self, router: Router, front: Front, sessions: Sessions) -> None:
        self._sessions = sessions
        self._homes = sessions.homes
        calls = sessions.calls
        self._store, self._clock, self._replicas = calls.backlog.store, calls.clock, calls.replicas
        self._hub = hub = sessions.homes.hub
        self._front = front
        self._operation = router.operation("trickle")
        self._segments = Segments(hub)
        base = sessions.urls.bases[-1]
        self._replica = lru_cache(64)(
            lambda url: Target(
                f"{url}{base}/ai/trickle",
                Purpose("replica"),
                long_polls=True,
                tls_name=self._replicas.tls_name,
            )
        )

    async def serve(self, client: ClientSide, path: str) -> web.StreamResponse:
        """`path` is `/{channel}` or `/{channel}/{part}`."""
        name, _, part = path[1:].partition("/")
        relayed = same_secret(client.headers.get(RELAY, ""), self._replicas.secret)
        if relayed or (name not in self._hub.channels and name not in self._homes.sessions):
            with suppress(Refusal):
                await self._store.sync()
        exchange = self._front.begin(client, "trickle", "", path)
        exchange.session = session = self._homes.sessions.get(name)
        exchange.runner = session.runner if session else None
        exchange.awaited = session is not None
        if session is not None:
            exchange.rail, exchange.payer = session.rail, session.payer
        handle = partial(self._handle, name=name, part=part, relayed=relayed)
        return await self._front.serve(exchange, self._operation, handle, screened=not relayed)

    async def _handle(self, exchange: Exchange, name: str, part: str, relayed: bool) -> None:
        attached = _Attached(exchange)
        session = self._homes.sessions.get(name)
        if session is not None:
            if self._sessions.is_cut_off(session):
                raise StoreUnavailable
            session.streams.add(attached)
        try:
            home = self._homes.home_of(name)
            if home is not None and home != self._replicas.id:
                if relayed:
                    raise Refusal(503, "the channel is moving; try again", reason="channel_moving")
                if await self._relay(exchange, home, f"/{name}/{part}".rstrip("/")):
                    return
                if session is not None:
                    await self._take_over(session, name, home)
                    if self._homes.home_of(name) not in (None, self._replicas.id):
                        return await self._handle(exchange, name, part, relayed)
            if (answer := await self._serve_here(exchange, session, name, part)) is not None:
                exchange.answer(answer)
        finally:
            if session is not None:
                session.streams.discard(attached)
                session.active_at = self._clock.now()

    async def _relay(self, exchange: Exchange, home: str, path: str) -> bool:
        """False if that replica is gone."""
        url = self._replicas.url_of(home)
        if url is None:
            return False
        exchange.request.path = path
        try:
            proof = f"{RELAY}: {self._replicas.secret}\r\n"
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
                    channel.home = self._replicas.id
                    channel.head = int(tx.get(f"head/{name}") or 0)

        await self._sessions.change(session, move)

    async def _serve_here(
        self, exchange: Exchange, session: Session | None, name: str, part: str
    ) -> Response | None:
        method = exchange.client.method
        channel = self._hub.channels.get(name)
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
                await self._sessions.change(session, partial(_remove, name))
            return plain(200)
        if channel.is_o2r and part != str(channel.head):
            with suppress(Refusal):
                await self._store.sync()
        keep_head = partial(self._keep_head, session, name)
        return await self._segments.serve(exchange, channel, part, keep_head)

    async def _keep_head(self, session: Session | None, name: str, head: int) -> None:
        """Stored before readers see it, so that numbering never goes back. Video outranks that."""

        def write(tx: Transaction) -> None:
            if (kept := tx.get(f"head/{name}")) is not None and head > int(kept):
                tx.put(f"head/{name}", b"%d" % head)

        if session is not None and session.stored and self._store.fault is None:
            with suppress(Refusal):
                await self._store.transact(write)


def _remove(channel_name: str, tx: Transaction, record: SessionRecord) -> None:
    record.channels = {n: c for n, c in record.channels.items() if c.channel_name != channel_name}
    tx.delete(f"head/{channel_name}")
