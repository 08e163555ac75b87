"""Makes blocks. Live nodes take turns, and each stands in, a little later, for those before it."""

import asyncio
from contextlib import suppress

from ce_gateway_node.ledger.records import Invalid, Seal
from ce_gateway_node.ledger.state import NetworkState
from ce_gateway_node.replication.follower import Follower
from ce_gateway_node.replication.shared_log import LogUnavailable

LIVE_MS = 180_000
#: The clock may be set back during a wait.
MAX_WAIT_MS = 1000
#: However slow the blocks are, this many may be missed.
STALL_BLOCKS = 3


def stall(state: NetworkState, now_ms: int, max_stall: float) -> str | None:
    """Why no blocks are being made, if none are."""
    length = state.chain.block_ms
    ahead = state.chain.slot * length - now_ms
    max_gap = max(max_stall * 1000, STALL_BLOCKS * length)
    if ahead > max_gap:
        return (
            "the last block was sealed while the log's clock was ahead, or the clock is behind "
            f"now; there can be no other for {ahead // 1000} s"
        )
    if -ahead > max_gap + length:
        return f"no block has been sealed for {-ahead // 1000 - length // 1000} s"
    return None


def turn_ms(state: NetworkState, node: str, slot: int) -> int:
    """When `node` seals `slot`, if no other has."""
    length = state.chain.block_ms
    since = slot * length - LIVE_MS
    live = sorted({node, *(id_ for id_, peer in state.peers.items() if peer.seen_ms >= since)})
    rank = (live.index(node) - slot) % len(live)
    return slot * length + length * rank // len(live)


async def seal_forever(follower: Follower) -> None:
    state = follower.ledger.state
    while True:
        now = follower.now_ms()
        length = state.chain.block_ms
        slot = now // length
        sealed = slot <= state.chain.slot
        turn = (slot + 1) * length if sealed else turn_ms(state, follower.identity.id, slot)
        if now < turn:
            await asyncio.sleep(min(turn - now, MAX_WAIT_MS) / 1000)
            continue
        # Past the slot's end the seal is worthless, so its verdict is not waited for.
        with suppress(Invalid, LogUnavailable, TimeoutError):
            async with asyncio.timeout(length / 1000):
                await follower.submit(Seal(slot))
        await asyncio.sleep(0.001)
