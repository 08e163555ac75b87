"""This process's view of the ledger: our id, the height, and the open channels."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from time import monotonic, time

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.settings import http_url
from ce_gateway.store import StoreUnavailable
from ce_gateway_credits.client import Channel, NodeClient, NodeError, Status
from ce_gateway_credits.restores import close_if_restored
from ce_gateway_credits.settings import TOKEN_FILE, CreditSettings

log = logging.getLogger(__name__)

#: Receipts that name unknown channels cannot make us ask the node more often than this.
MIN_POLL_GAP = 0.25
MAX_AGE = 30.0
LOOKUP_WAIT = 3.0
#: The public ledger's since 23 June 2026. Its nodes do not report it.
PUBLIC_BURN_BPS = 8000
#: However slow a ledger's blocks are, it may miss this many.
STALL_BLOCKS = 3


class LedgerView:
    """What our node last said of the ledger, kept fresh by a poll."""

    node: NodeClient

    def __init__(self, gateway: Gateway, settings: CreditSettings) -> None:
        self._gateway = gateway
        self._settings = settings
        self._http = gateway.client()
        self.host = ""
        self.height = 0
        # A node that replays its ledger lists channels that have since been reclaimed.
        self.greatest_height = 0
        self.channels: dict[str, Channel] = {}
        self.fault: str | None = "the CE node has not answered yet"
        self.burn_bps = PUBLIC_BURN_BPS
        self.block_seconds = 10.0
        #: Why a receipt taken now might never be paid, though the node answers.
        self.stall: str | None = None
        self.close_fault: str | None = None
        self._moved_at = monotonic()
        self._token_works = False
        self._good_until = self._read_at = 0.0
        self._wanted = asyncio.Event()
        self._next_poll = asyncio.Event()
        gateway.spawn(self._follow)

    async def protect_node(self) -> None:
        url = http_url(self._settings.node_url)
        # A name that does not resolve yet shows up in readiness.
        with suppress(OSError):
            await self._gateway.protect(url.raw_host or "", url.port or 0)

    @property
    def fresh(self) -> bool:
        return monotonic() < self._good_until

    async def require_collectable(self) -> None:
        if not self.fresh and not self.host:
            await self.look_again()
        if not self.fresh or self.stall or self.close_fault:
            raise unavailable()

    async def look_again(self) -> None:
        """Wait for a poll that starts after now, but not for a node that hangs."""
        self._wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(LOOKUP_WAIT):
                await self._next_poll.wait()

    def near_expiry(self, channel: Channel) -> bool:
        return channel.expiry_height - self.greatest_height <= self._settings.expiry_margin

    def nears_expiry_at(self, channel: Channel) -> float:
        """A Unix time before which `near_expiry` stays false. A slot has one block at most."""
        blocks = channel.expiry_height - self._settings.expiry_margin - self.greatest_height
        # The next block may come at once, and the last may not have reached our node yet.
        return self._read_at + (blocks - 2) * self.block_seconds

    def doubt_token(self) -> None:
        """Take no payment that could not be redeemed."""
        self._token_works, self._good_until = False, 0

    async def _follow(self) -> None:
        interval = self._settings.poll_interval
        while True:
            self._wanted.clear()
            this_poll = self._next_poll
            self._next_poll = asyncio.Event()
            try:
                await self._poll()
                self.fault = None
            except (NodeError, StoreUnavailable, ValueError) as error:
                if self.fault != str(error):
                    log.warning("credits: %s", error)
                self.fault = str(error)
            finally:
                this_poll.set()
            await asyncio.sleep(min(MIN_POLL_GAP, interval))
            with suppress(TimeoutError):
                async with asyncio.timeout(interval - MIN_POLL_GAP):
                    await self._wanted.wait()

    async def _poll(self) -> None:
        began = monotonic()
        asked_at = time()
        settings = self._settings
        if not self._token_works:
            token = settings.token(self._gateway.config.core.data_dir / TOKEN_FILE)
            self.node = NodeClient(self._http, settings.node_url, token)
        status = await self.node.status()
        if not self._token_works:
            # The one write that changes nothing: a receipt for nothing, to ourselves.
            await self.node.sign_receipt("00" * 32, status.node_id, 0)
            self._token_works = True
        self.channels = {each.channel_id: each for each in await self.node.channels()}
        if not self.host:
            ours = [each for each in self.channels.values() if each.host == status.node_id]
            await self._gateway.store.transact(partial(close_if_restored, ours))
        self._note_pace(status, began)
        rates = status.burn_bps, settings.burn_bps, PUBLIC_BURN_BPS
        self.burn_bps = next(rate for rate in rates if rate is not None)
        self.host, self.height = status.node_id, status.height
        self.greatest_height = max(self.greatest_height, status.height)
        self._read_at = asked_at
        self._good_until = began + MAX_AGE + settings.poll_interval

    def _note_pace(self, status: Status, now: float) -> None:
        self.block_seconds = status.block_ms / 1000
        if status.height != self.height or not self.host:
            self._moved_at, self.stall = now, None
        timeout = max(self._settings.max_stall, STALL_BLOCKS * self.block_seconds)
        if not self.stall and now - self._moved_at > timeout:
            self.stall = (
                f"the CE node has stood at height {status.height} for over credits.max_stall"
            )
            log.warning("credits: %s", self.stall)


def unavailable() -> Refusal:
    text = "the gateway cannot use its CE node; try again"
    return Refusal(503, text, reason="node_unavailable", headers={"Retry-After": "2"})
