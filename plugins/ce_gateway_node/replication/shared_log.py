"""What a network needs of the ordered log that its nodes share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

BATCH = 512


class Appended(NamedTuple):
    """A record as the log holds it."""

    position: int
    time_ms: int
    data: bytes


class LogUnavailable(Exception):
    """The log cannot be used now. After an append, the records may be in the log or not."""


class SharedLog(Protocol):
    """The ordered log. Each method may raise `LogUnavailable`."""

    async def append(self, records: Sequence[bytes]) -> None:
        """Add records in order, durably, each stamped with the log's own time."""

    async def read(self, position: int) -> list[Appended]:
        """Some records from `position` on. If there are none, wait a moment and return none."""

    async def last(self) -> int:
        """The position of the last record, or -1."""

    async def close(self) -> None: ...
