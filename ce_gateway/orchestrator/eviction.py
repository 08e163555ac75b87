"""Blocking cuts a client's streams at once. Its sessions must stop being charged too."""

import asyncio

from ce_gateway.orchestrator.oversight import SESSIONS_PER_TURN
from ce_gateway.routing.blocks import Blocks
from ce_gateway.sessions.endings import Endings
from ce_gateway.sessions.index import SessionIndex

#: More than one, for sessions that were still being opened.
ROUNDS = 10


class Eviction:
    def __init__(self, blocks: Blocks, index: SessionIndex, endings: Endings) -> None:
        self._blocks = blocks
        self._index = index
        self._endings = endings
        self._blocks_seen = self._rounds_left = 0

    async def end_blocked(self) -> None:
        """Looks at every session, so only for a while after a new block."""
        blocks = self._blocks
        if self._blocks_seen != blocks.added:
            self._blocks_seen, self._rounds_left = blocks.added, ROUNDS
        if not self._rounds_left:
            return
        for count, session in enumerate(list(self._index.open.values()), 1):
            if blocks.has_payer(session.payer) or blocks.has_address(session.client_ip):
                await self._endings.release(session, "blocked")
            elif not count % SESSIONS_PER_TURN:
                await asyncio.sleep(0)
        self._rounds_left -= 1
