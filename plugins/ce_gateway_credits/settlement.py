"""Turns receipts into credits: stop taking them, submit the highest, and see it on the ledger."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.store import Transaction
from ce_gateway_credits import tabs
from ce_gateway_credits.client import Channel, NodeError
from ce_gateway_credits.ledger_view import LedgerView
from ce_gateway_credits.payouts import Payouts
from ce_gateway_credits.settings import CreditSettings
from ce_gateway_credits.tabs import Tab
from ce_gateway_credits.wire import RAIL

log = logging.getLogger(__name__)

Step = Callable[[], Awaitable[None]]

#: A node answers 202 unchecked and may drop the close, so it is sent again after this many blocks.
RESUBMIT_BLOCKS = 3
SESSION_SWEEP_SECONDS = 60
#: Each look-up may wait for a commit. One at a time, they would fall behind new sessions.
SWEEP_AT_ONCE = 500


class Settlement:
    """The channels that owe us. It closes each when it is idle, used up or about to expire."""

    def __init__(self, gateway: Gateway, settings: CreditSettings, ledger: LedgerView) -> None:
        self._gateway = gateway
        self._store = gateway.store
        self._ledger = ledger
        self._idle_timeout = settings.idle_timeout
        # Undecoded, because a tab changes with every payment and is read once a round.
        self._stored: dict[str, bytes] = {}
        self._submitted: dict[str, int] = {}
        self._payouts = Payouts(gateway, ledger, settings.confirmations)
        self._serving_since = self._swept_at = time.time()
        self._fault: str | None = None
        metrics = gateway.metrics
        self._unredeemed = metrics.gauge(
            "unredeemed_value",
            "Earned and not yet settled, in the rail's smallest unit.",
            ("rail",),
        ).labels(RAIL)
        self._count = metrics.gauge("credit_channels", "Channels that owe us.", ("state",))
        metrics.on_scrape(self._report)
        gateway.readiness("credits", lambda: ledger.fault or ledger.stall or self._fault)

    @classmethod
    async def start(
        cls, gateway: Gateway, settings: CreditSettings, ledger: LedgerView
    ) -> "Settlement":
        settlement = cls(gateway, settings, ledger)
        await gateway.store.watch(tabs.TABS, settlement._changed)
        return settlement

    @hookimpl
    async def settle(self) -> None:
        ledger = self._ledger
        if not ledger.fresh or self._store.fault:
            # Nobody could pay, so nobody was idle.
            self._serving_since = time.time()
            if ledger.fresh:
                await self._run(self._closes([tab for tab in self._tabs() if self._is_final(tab)]))
            return
        with suppress(NodeError):  # The ledger's view reports a node that is down.
            await self._payouts.revive()
        if not self._stored or not await self._gateway.leads(RAIL):
            self._payouts.expect([])
            self._fault = ledger.close_fault = None
            return
        await self._stop_taking()
        closing = [tab for tab in self._tabs() if tab.closing]
        listed = ledger.channels
        gone = [tab for tab in closing if listed.get(tab.channel.channel_id) != tab.channel]
        self._payouts.expect(gone)
        confirm = partial(self._payouts.confirm, gone, ledger.height)
        await self._run([*self._closes(closing), confirm])

    def stays_open_until(self, channel: Channel) -> float:
        """A Unix time before which it is closed neither for its expiry nor for being idle."""
        now = time.time()
        stored = self._stored.get(channel.channel_id)
        # One that has not paid yet is idle no sooner than if another receipt paid now.
        idle_at = self._idle_at(tabs.decode(stored)) if stored else now + self._idle_timeout
        return max(min(idle_at, self._ledger.nears_expiry_at(channel)), now)

    def _is_final(self, tab: Tab) -> bool:
        """Whether it can be closed with no write. Other replicas may still take its receipts."""
        return tab.closing or (not self._store.shared and self._ledger.near_expiry(tab.channel))

    def _closes(self, closing: list[Tab]) -> list[Step]:
        listed = self._ledger.channels
        due = [tab for tab in closing if listed.get(tab.channel.channel_id) == tab.channel]
        due.sort(key=lambda tab: tab.channel.expiry_height)
        return [partial(self._submit, tab) for tab in due]

    async def _run(self, steps: list[Step]) -> None:
        fault = general = None
        for step in steps:
            try:
                await step()
            except NodeError as error:
                fault = f"cannot close a channel: {error}"
                # A 4xx may be about one channel, and no one payer may close the shop.
                if error.status is not None and error.status >= 500:
                    general = fault
                if error.status == 401:
                    self._ledger.doubt_token()
                if error.status in (None, 401):
                    break
        if fault and fault != self._fault:
            log.warning("credits: %s", fault)
        self._fault, self._ledger.close_fault = fault, general

    def _tabs(self) -> list[Tab]:
        """Those that this node can close."""
        every = map(tabs.decode, self._stored.values())
        return [tab for tab in every if tab.channel.host == self._ledger.host]

    async def _stop_taking(self) -> None:
        now = time.time()
        taking = [tab for tab in self._tabs() if not tab.closing]
        busy: set[str] = set()
        if now - self._swept_at > SESSION_SWEEP_SECONDS or any(
            self._must_close(tab) or self._is_idle(tab, now) for tab in taking
        ):
            busy = await self._funding_sessions()
            self._swept_at = now

        def mark(channel_id: str, tx: Transaction) -> None:
            if (tab := tabs.load(tx, channel_id)) is None:
                return
            if self._must_close(tab) or (self._is_idle(tab, now) and channel_id not in busy):
                tab.closing = True
            else:
                tab.used_at = max(tab.used_at, now)
            tabs.save(tx, tab)

        for tab in taking:
            if self._must_close(tab) or self._is_idle(tab, now):
                await self._store.transact(partial(mark, tab.channel.channel_id))

    def _must_close(self, tab: Tab) -> bool:
        return tab.exhausted or self._ledger.near_expiry(tab.channel)

    def _is_idle(self, tab: Tab, now: float) -> bool:
        return now > self._idle_at(tab)

    def _idle_at(self, tab: Tab) -> float:
        return max(tab.used_at, self._serving_since) + self._idle_timeout

    async def _funding_sessions(self) -> set[str]:
        """The channels of running sessions. One that was paid far ahead is quiet, but not idle."""
        orchestrator = self._gateway.orchestrator
        busy = set[str]()
        assert orchestrator is not None
        channels = await self._store.scan(tabs.SESSIONS)
        manifests = list(channels)

        def forget(ended: set[str], tx: Transaction) -> None:
            for manifest_id in ended:
                tx.delete(f"{tabs.SESSIONS}/{manifest_id}")

        for start in range(0, len(manifests), SWEEP_AT_ONCE):
            some = manifests[start : start + SWEEP_AT_ONCE]
            found = await asyncio.gather(*(orchestrator.terms(RAIL, each) for each in some))
            running = {each for each, terms in zip(some, found, strict=True) if terms}
            busy.update(channels[each].decode() for each in running)
            await self._store.transact(partial(forget, set(some) - running))
        return busy

    async def _submit(self, tab: Tab) -> None:
        channel_id, height = tab.channel.channel_id, self._ledger.height
        last = self._submitted.get(channel_id)
        if last is None or not 0 <= height - last < RESUBMIT_BLOCKS:
            await self._ledger.node.close_channel(channel_id, tab.highest, tab.signature.hex())
            if channel_id in self._stored:
                self._submitted[channel_id] = height

    def _changed(self, channel_id: str, stored: bytes | None) -> None:
        if stored is None:
            self._stored.pop(channel_id, None)
            self._submitted.pop(channel_id, None)
        else:
            self._stored[channel_id] = stored

    def _report(self) -> None:
        owing = [tabs.decode(stored) for stored in self._stored.values()]
        closing = sum(tab.closing for tab in owing)
        self._unredeemed.value = sum(tab.highest for tab in owing)
        self._count.labels("open").value = len(owing) - closing
        self._count.labels("closing").value = closing
