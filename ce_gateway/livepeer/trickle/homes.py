"""Which session each channel belongs to, and which process holds its segments."""

import asyncio
from collections.abc import Iterable

from ce_gateway.livepeer.session import ChannelRecord, Session
from ce_gateway.livepeer.trickle.channel import Channel
from ce_gateway.livepeer.trickle.hub import Hub
from ce_gateway.store.replicas import Replicas


class Homes:
    def __init__(self, hub: Hub, replicas: Replicas) -> None:
        self.hub = hub
        self._replicas = replicas
        self.sessions: dict[str, Session] = {}
        #: Closed channels that another replica still drains, and its id.
        self._draining: dict[str, str] = {}

    def home_of(self, name: str) -> str | None:
        if (session := self.sessions.get(name)) is None:
            return self._draining.get(name)
        channels = session.record.channels.values()
        return next((each.home for each in channels if each.channel_name == name), None)

    def update(
        self, session: Session, before: Iterable[ChannelRecord], after: Iterable[ChannelRecord]
    ) -> None:
        hub = self.hub
        kept = {each.channel_name: each for each in after}
        for gone in before:
            if gone.channel_name not in kept:
                self._close(gone.channel_name, gone.home)
        for name, record in kept.items():
            self.sessions[name] = session
            here = hub.channels.get(name)
            is_ours = record.home == self._replicas.id
            if is_ours and (here is None or here.moved):
                channel = Channel(name, record.mime_type, hub.settings.segments, record.head)
                channel.owner = session.id
                hub.add(channel)
            elif not is_ours and here is not None:
                here.moved = True
                hub.close(name)

    def _close(self, name: str, home: str) -> None:
        self.sessions.pop(name, None)
        self.hub.close(name)
        if home != self._replicas.id and self._replicas.alive(home):
            self._draining[name] = home
            loop = asyncio.get_running_loop()
            loop.call_later(self.hub.settings.drain, self._draining.pop, name, None)
