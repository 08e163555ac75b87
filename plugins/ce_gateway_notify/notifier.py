"""Decides when there is news, and has it sent."""

import math
from time import monotonic

from ce_gateway.gateway import Gateway
from ce_gateway_notify.board import Board, Troubles
from ce_gateway_notify.channels import channels_of
from ce_gateway_notify.lasting import Debouncer
from ce_gateway_notify.notices import news
from ce_gateway_notify.settings import NotifySettings
from ce_gateway_notify.troubles import STORE, Inspection

LOOK_SECONDS = 5


class Notifier:
    """The task that looks for news, which no call waits for. A notice has all since the last."""

    def __init__(self, gateway: Gateway, settings: NotifySettings) -> None:
        self._gateway, self._settings = gateway, settings
        self._channels = channels_of(settings)
        self._board = Board(gateway)
        #: Replicas cannot agree without the store, so each tells of its own loss of it.
        #: Only one of them tells of its return.
        self._told_alone: Troubles = {}
        self._sent_at = -math.inf

    async def start(self) -> None:
        await self._board.load()
        self._lasting = Debouncer(self._settings.delay, self._board.told.values(), monotonic())
        for channel in self._channels:
            self._gateway.spawn(channel.deliver)
        self._gateway.every(min(LOOK_SECONDS, self._settings.delay / 3), self._round)

    async def _round(self) -> None:
        look = await Inspection(self._gateway).take()
        seen = self._lasting.update(look.troubles, look.silent, monotonic())
        is_alone = STORE in seen and self._gateway.store.shared
        alone = {STORE: seen.pop(STORE)} if is_alone else {}
        await self._board.share(seen)
        if monotonic() - self._sent_at >= self._settings.spacing:
            if self._told_alone and not alone and not await self._board.is_first_to_tell_return():
                self._told_alone = {}
            self._tell(alone, seen)
        # News that no channel has sent yet must still be news after a restart.
        if any(channel.is_idle for channel in self._channels):
            await self._board.save()

    def _tell(self, alone: Troubles, seen: Troubles) -> None:
        board, before, now = self._board, self._told_alone, alone
        self._told_alone = alone
        if board.leads:
            before = before | board.told
            board.told = board.elsewhere | seen
            now = now | board.told
        broken = [each for name, each in now.items() if name not in before]
        mended = [each for name, each in before.items() if name not in now]
        if broken or mended:
            self._sent_at = monotonic()
            notice = news(broken, mended)
            for channel in self._channels:
                channel.post(notice)
