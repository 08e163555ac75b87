"""Moves a long body from one plain socket to another inside the kernel, which halves its cost.

It only stands in for the transports. It leaves them the last byte, and stops at anything unusual,
so that they meet every end of input and every error in their ordinary way.
"""

import asyncio
import fcntl
import os
import select
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ce_gateway.proxy.sides import Side

MIN_BYTES = 1 << 20
PIPE_BYTES = 1 << 20
#: Each takes four of the spare descriptors, and a pipe's worth of the kernel's memory.
MAX_AT_ONCE = 16


class Splicer:
    def __init__(self) -> None:
        self.running = 0

    async def move(
        self,
        source: asyncio.Transport,
        side: Side,
        size: int,
        taken: Callable[[int], None],
        stopped: asyncio.Future[None],
    ) -> bool:
        """Pass on some of the next `size` bytes, maybe none, unless `stopped` resolves first.

        `taken` gets each count that leaves `source`. False says that `side` broke; its transport
        will report a plain close, on a later turn of the loop.
        """
        if size < MIN_BYTES or self.running >= MAX_AT_ONCE:
            return True
        if (sink := side.socket) is None or not (_fits(source) and _fits(sink)):
            return True
        with ExitStack() as stack:
            try:
                pump = _Pump(source, side, sink, size - 1, taken, stopped, stack)
            except OSError:
                return True
            self.running += 1
            source.pause_reading()
            try:
                return await pump.run()
            finally:
                self.running -= 1
                if not source.is_closing():
                    source.resume_reading()


def _fits(transport: asyncio.Transport) -> bool:
    is_plain = not transport.is_closing() and transport.get_extra_info("ssl_object") is None
    return is_plain and sys.platform == "linux"


class _Pump:
    def __init__(
        self,
        source: asyncio.Transport,
        side: Side,
        sink: asyncio.Transport,
        size: int,
        taken: Callable[[int], None],
        stopped: asyncio.Future[None],
        stack: ExitStack,
    ) -> None:
        def owned(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        self._loop = asyncio.get_running_loop()
        self._sink = sink
        self._left = size
        self._taken = taken
        self._stopped = stopped
        self._side = side
        self._in_pipe = 0
        self._pipe_out, self._pipe_in = map(owned, os.pipe())
        # The loop will not watch a descriptor that belongs to a transport.
        self._from = owned(os.dup(source.get_extra_info("socket").fileno()))
        self._to = owned(os.dup(sink.get_extra_info("socket").fileno()))
        self._faults = select.poll()
        self._faults.register(self._from, select.POLLERR)
        with suppress(OSError):
            fcntl.fcntl(self._pipe_in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    async def run(self) -> bool:
        self._loop.add_writer(self._to, self._writable)
        try:
            await self._stopped
        finally:
            self._stop()
            self._side.emptied()
            if self._in_pipe:
                self._sink.abort()  # Whatever it sent next would follow a gap.
        return not self._in_pipe

    def _readable(self) -> None:
        try:
            size = min(self._left, PIPE_BYTES)
            count = os.splice(self._from, self._pipe_in, size, flags=os.SPLICE_F_NONBLOCK)
        except OSError:
            # EAGAIN too: splice cannot pass TCP's urgent mark, and we would be woken for ever.
            count = 0
        if not count:
            return self._stop()
        # uvloop calls a watcher only once more after a reset, however many bytes come before it.
        self._left = 0 if self._faults.poll(0) else self._left - count
        self._in_pipe = count
        self._taken(count)
        if not self._drain() and not self._stopped.done():
            self._side.filled()
            self._loop.remove_reader(self._from)
            self._loop.add_writer(self._to, self._writable)

    def _writable(self) -> None:
        # What the transport still holds goes first.
        if not self._sink.get_write_buffer_size() and self._drain():
            self._side.emptied()
            self._loop.remove_writer(self._to)
            self._loop.add_reader(self._from, self._readable)

    def _drain(self) -> bool:
        """Whether the pipe is empty, and there is more to move."""
        try:
            while self._in_pipe:
                self._in_pipe -= os.splice(
                    self._pipe_out, self._to, self._in_pipe, flags=os.SPLICE_F_NONBLOCK
                )
        except BlockingIOError:
            return False
        except OSError:
            self._left = 0
        if not self._left or self._sink.is_closing():
            self._stop()
        return not self._stopped.done()

    def _stop(self) -> None:
        self._loop.remove_reader(self._from)
        self._loop.remove_writer(self._to)
        if not self._stopped.done():
            self._stopped.set_result(None)
