"""What a runner may ask for with a session's token: channels, proxies and a stop."""

import re
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from ce_gateway.addresses.urls import as_http
from ce_gateway.errors import Refusal
from ce_gateway.livepeer.control import OK
from ce_gateway.livepeer.heartbeats import bad_credential
from ce_gateway.livepeer.session import (
    ChannelRecord,
    Session,
    SessionEnded,
    SessionRecord,
    UnknownSession,
)
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.proxy.headers import SESSION_TOKEN
from ce_gateway.routing import Router, json_response, parse_json, read_body, read_json
from ce_gateway.runtime.ids import ID, random_id, same_secret
from ce_gateway.settings import http_url
from ce_gateway.store import Transaction

MAX_CHANNELS_AT_ONCE = 25
MAX_CHANNELS_PER_SESSION = 256
MAX_PROXIES = 25


class WantedChannel(msgspec.Struct):
    name: Annotated[str, Meta(max_length=256)]
    mime_type: Annotated[str, Meta(max_length=256)] | None = None


class NewChannels(msgspec.Struct):
    channels: Annotated[list[WantedChannel], Meta(max_length=MAX_CHANNELS_AT_ONCE)]


class OldChannels(msgspec.Struct):
    channels: Annotated[list[str], Meta(max_length=MAX_CHANNELS_PER_SESSION)]


class NewProxy(msgspec.Struct):
    target_url: str | None = None


class Callbacks:
    def __init__(self, router: Router, sessions: Sessions) -> None:
        self._sessions, self._urls, self._homes = sessions, sessions.urls, sessions.homes
        self._replicas = sessions.calls.replicas
        base = "/runner/{runner_id}/session/{session_id}"
        router.add("POST", f"{base}/channels", self.create_channels)
        router.add("DELETE", f"{base}/channels", self.delete_channels)
        router.add("POST", f"{base}/proxy", self.create_proxy)
        router.add("POST", f"{base}/stop", self.runner_stop)

    async def create_channels(self, request: web.BaseRequest, **ids: str) -> web.Response:
        session = await self._session(request, **ids)
        wanted = (await read_json(request, NewChannels)).channels
        fresh: dict[str, ChannelRecord] = {}
        for channel in wanted:
            mime_type = (channel.mime_type or "").strip() or "application/octet-stream"
            if not channel.name.strip() or not re.fullmatch(r"[ -~]+", mime_type):
                text = "each channel needs a name, and a mime_type in plain ASCII"
                raise Refusal(400, text, reason="invalid_channel")
            suffix = f"-{channel.name}" if ID.fullmatch(channel.name) else ""
            record = ChannelRecord(f"channel_{random_id(16)}{suffix}", mime_type, self._replicas.id)
            fresh.setdefault(channel.name, record)

        def add(tx: Transaction, record: SessionRecord) -> dict[str, ChannelRecord]:
            new = fresh.keys() - record.channels.keys()
            if new and (
                len(record.channels) + len(new) > MAX_CHANNELS_PER_SESSION
                or len(self._homes.sessions) + len(new) > self._homes.hub.settings.max_channels
            ):
                raise Refusal(503, "too many trickle channels", reason="too_many_channels")
            for name in new:
                record.channels[name] = fresh[name]
                tx.put(f"head/{fresh[name].channel_name}", b"0")
            return record.channels

        held = await self._sessions.change(session, add)
        return json_response(
            {"channels": [self._urls.channel(c.name, held[c.name]) for c in wanted]}
        )

    async def delete_channels(self, request: web.BaseRequest, **ids: str) -> web.Response:
        session = await self._session(request, **ids)
        asked = (await read_json(request, OldChannels)).channels

        def remove(tx: Transaction, record: SessionRecord) -> list[str]:
            names = {channel.channel_name: name for name, channel in record.channels.items()}
            deleted = []
            for given in asked:
                if channel := record.channels.pop(names.get(given, given), None):
                    tx.delete(f"head/{channel.channel_name}")
                    deleted.append(given)
            return deleted

        return json_response({"deleted": await self._sessions.change(session, remove)})

    async def create_proxy(self, request: web.BaseRequest, **ids: str) -> web.Response:
        session = await self._session(request, **ids)
        url = (parse_json(await read_body(request) or b"{}", NewProxy).target_url or "").strip()
        try:
            if url:
                http_url(as_http(url))
        except ValueError as error:
            raise Refusal(400, f"target_url {error}", reason="invalid_proxy") from None
        proxy_id = random_id(16)

        def add(tx: Transaction, record: SessionRecord) -> None:
            if len(record.proxies) + bool(record.app_proxy) >= MAX_PROXIES:
                text = f"a session has at most {MAX_PROXIES} proxies"
                raise Refusal(403, text, reason="too_many_proxies")
            record.proxies[proxy_id] = url

        await self._sessions.change(session, add)
        return json_response({"proxy_id": proxy_id, "url": self._urls.proxy(proxy_id)})

    async def runner_stop(
        self, request: web.BaseRequest, runner_id: str, session_id: str
    ) -> web.Response:
        record = await self._sessions.record(runner_id, session_id)
        _require_token(request, record)
        if not record.reason:
            await self._sessions.release(self._sessions.open[session_id], "runner_stop")
        return json_response(OK)

    async def _session(self, request: web.BaseRequest, runner_id: str, session_id: str) -> Session:
        try:
            session = await self._sessions.find(runner_id, session_id)
        except (UnknownSession, SessionEnded):
            raise bad_credential("invalid session token") from None
        _require_token(request, session.record)
        return session


def _require_token(request: web.BaseRequest, record: SessionRecord) -> None:
    if not same_secret(request.headers.get(SESSION_TOKEN, ""), record.token):
        raise bad_credential("invalid session token")
