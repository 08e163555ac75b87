"""One budget for all the bodies that are held in memory on clients' behalf."""

from collections.abc import Callable

from ce_gateway.errors import Refusal

#: A buffer up to this size is not counted, since its request takes about as much anyway.
NEGLIGIBLE = 8 << 10


def buffers_full() -> Refusal:
    text = "too many bodies are in memory at once; try again"
    return Refusal(503, text, reason="buffers_full", headers={"Retry-After": "1"})


class Buffers:
    """Past the limit, the largest holders lose, so that small requests always get through."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._sizes: dict[Callable[[], object], int] = {}

    def count(self, evict: Callable[[], object], size: int) -> None:
        """Say how much one holder has now. `evict` names it, and makes it let go."""
        self.used -= self._sizes.pop(evict, 0)
        if size > NEGLIGIBLE:
            self._sizes[evict] = size
            self.used += size
            if self.used > self.limit:
                self._evict_largest()

    def _evict_largest(self) -> None:
        # A little more than is needed, so that the next byte does not sort them all again.
        for evict in sorted(self._sizes, key=self._sizes.__getitem__, reverse=True):
            if self.used <= self.limit - self.limit // 64:
                return
            if size := self._sizes.pop(evict, 0):
                self.used -= size
                evict()
