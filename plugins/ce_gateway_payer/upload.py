"""A request body that streams, and can still be sent again after a 402."""

import tempfile
from collections.abc import AsyncIterator

from aiohttp import web

from ce_gateway import Refusal
from ce_gateway.forwarding import invite_body, read_some

IN_MEMORY = 256 << 10
#: How much may have gone out before a challenge comes back. A front proxy may take it all first.
KEPT_UNPAID = 16 << 30
#: A paid request, or one on a session, is seldom sent again.
KEPT_PAID = 16 << 20


class Upload:
    """A client's body. What has been read is kept in an unlinked file; the rest is to come."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        # The data path keeps a body that arrived with its headers.
        self._streams = not request.content.is_eof()
        self._kept = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self._size = 0
        self._invited = self._held = False
        self.repeatable = True

    @property
    def has_arrived(self) -> bool:
        return not self._streams

    def body(self, keep: int) -> tuple[AsyncIterator[bytes], int | None] | None:
        """The whole body, for `Exchange.ask`. It stays repeatable for up to `keep` bytes."""
        self.hold()
        self._held = False
        return (self._chunks(keep), self._request.content_length) if self._streams else None

    def hold(self) -> None:
        """Read no more for the attempt under way, since there will be another."""
        self._held = True
        if not self.repeatable:
            text = "the request had to be sent again, but its body was too large to keep"
            raise Refusal(502, text, reason="body_not_kept")

    def close(self) -> None:
        self._kept.close()

    async def _chunks(self, keep: int) -> AsyncIterator[bytes]:
        for offset in range(0, self._size, IN_MEMORY):
            self._kept.seek(offset)
            yield self._kept.read(IN_MEMORY)
        if not self._invited:
            self._invited = True
            invite_body(self._request)
        while chunk := await read_some(self._request.content):
            self.repeatable &= self._held or self._size + len(chunk) <= keep
            if self.repeatable:
                try:
                    self._kept.write(chunk)
                    self._kept.flush()
                    self._size += len(chunk)
                except OSError:
                    self.repeatable = False
            if self._held:
                # Not a plain end, which would pass for a whole body.
                raise ConnectionAbortedError
            yield chunk
