"""The queue for the facilitator, which strangers can fill before any money has moved."""

import asyncio
from collections import deque

from ce_gateway import Refusal

#: Proofs that are being verified or wait for that: in all, and from one address.
MAX_QUEUED, MAX_QUEUED_PER_CLIENT = 1024, 512
MAX_WAIT = 10


class VerificationQueue:
    """The proofs that wait for the facilitator. A few go at once, and clients take turns."""

    def __init__(self, at_once: int) -> None:
        self._free = at_once
        self._total = 0
        self._by_client: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def enter(self, client: str) -> None:
        """Raises a 503. Otherwise `leave` must follow."""
        own = self._by_client.get(client, 0)
        if self._total >= MAX_QUEUED or own >= MAX_QUEUED_PER_CLIENT:
            raise _busy()
        self._total += 1
        self._by_client[client] = own + 1
        if self._free:
            self._free -= 1
            return
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        queue = self._waiting.setdefault(client, deque())
        queue.append(turn)
        timer = loop.call_later(MAX_WAIT, _give_up, turn)
        try:
            await turn
        except BaseException:
            if not turn.cancelled() and turn.exception() is None:
                self._pass_on()
            elif turn in queue:
                queue.remove(turn)
                if not queue:
                    del self._waiting[client]
            self._forget(client)
            raise
        finally:
            timer.cancel()

    def leave(self, client: str) -> None:
        self._forget(client)
        self._pass_on()

    def _forget(self, client: str) -> None:
        self._total -= 1
        if own := self._by_client.pop(client) - 1:
            self._by_client[client] = own

    def _pass_on(self) -> None:
        while self._waiting:
            queue = self._waiting.pop(client := next(iter(self._waiting)))
            turn = queue.popleft()
            if queue:
                self._waiting[client] = queue
            if not turn.done():
                return turn.set_result(None)
        self._free += 1


def _give_up(turn: asyncio.Future[None]) -> None:
    if not turn.done():
        turn.set_exception(_busy())


def _busy() -> Refusal:
    text = "too many x402 proofs are waiting to be verified; send this one again"
    return Refusal(503, text, reason="facilitator_busy", headers={"Retry-After": "1"})
