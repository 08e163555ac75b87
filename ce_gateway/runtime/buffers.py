"""One budget for all the bodies that are held in memory on clients' behalf."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Buffers:
    """Past the limit, the largest holder loses, so that small requests always get through."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._sizes: dict[Callable[[], object], int] = {}
        self.used = 0

    @contextmanager
    def holding(self, evict: Callable[[], object]) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts more bytes. `evict` must make the holder let go of them."""

        def count(size: int) -> None:
            if evict not in self._sizes:
                return
            self._sizes[evict] += size
            self.used += size
            while self.used > self.limit:
                largest = max(self._sizes, key=self._sizes.__getitem__)
                self.used -= self._sizes.pop(largest)
                largest()

        self._sizes[evict] = 0
        try:
            yield count
        finally:
            self.used -= self._sizes.pop(evict, 0)
