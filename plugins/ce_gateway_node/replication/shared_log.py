"""What a network needs of the ordered log that its nodes share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

BATCH = 512


class Appended(NamedTuple):
    position: int
    time_ms: int
    data: bytes


class LogUnavailable(Exception):
    """After an append, the records may be in the log or not."""


class SharedLog(Protocol):
    async def append(self, records: Sequence[bytes]) -> None:
        """Add records in order, durably, each stamped with the log's own time."""

    async def read(self, position: int) -> list[Appended]:
        """Some records from `position` on. If there are none, wait a moment and return none."""

    async def last(self) -> int:
        """The position of the last record, or -1."""

    async def close(self) -> None: ...
