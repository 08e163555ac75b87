"""Puts off small writes to the end of the event loop's turn.

A system call empties the processor's caches of the interpreter. Serving every ready request and
then writing for all of them costs a fifth less than writing after each.
"""

import asyncio
from collections.abc import Callable

FLUSH_TIMEOUT = 30


class Writes:
    def __init__(self) -> None:
        self._flushes: list[Callable[[], None]] = []

    def soon(self, flush: Callable[[], None]) -> None:
        """Call `flush` before any task that is woken from now on."""
        if not self._flushes:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._flushes.append(flush)

    def _flush_all(self) -> None:
        flushes = self._flushes
        self._flushes = []
        for flush in flushes:
            flush()


def close_soon(transport: asyncio.Transport) -> None:
    """Close after flushing, but do not wait for ever on a peer that has stopped reading."""
    if not transport.is_closing():
        if transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(FLUSH_TIMEOUT, transport.abort)
        transport.close()
