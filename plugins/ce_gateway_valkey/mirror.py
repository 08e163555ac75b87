"""This process's copy of the watched spaces, kept in step with the log. No I/O.

A stored value starts with a byte that says whether it lapses; an absent one is empty.
"""

import logging
import struct
from collections.abc import Iterable, Iterator

from ce_gateway.store import Entry, Watcher
from ce_gateway_valkey.server import Logged, key_text

log = logging.getLogger(__name__)

ABSENT = b""
_KEPT, _LAPSING = b"=", b"~"
_SIZES = struct.Struct(">II")


def stored(entry: Entry | None) -> bytes:
    if entry is None:
        return ABSENT
    return (_KEPT if entry.keep_until is None else _LAPSING) + entry.value


def value_of(held: bytes) -> bytes | None:
    return held[1:] if held else None


class Mirror:
    def __init__(self) -> None:
        #: The id of the last log entry applied.
        self.position = b"0-0"
        self.watchers: dict[str, list[Watcher]] = {}
        # Lapsing entries are left out: there are many, and the log does not say when they go.
        self._spaces: dict[str, dict[str, bytes]] = {}
        #: Changes to spaces that are being scanned, which are newer than the scan or the same.
        self._held_back: dict[str, dict[str, bytes]] = {}

    @property
    def unloaded(self) -> list[str]:
        return [space for space in self.watchers if space in self._held_back]

    def get(self, key: str) -> bytes | None:
        space, _, name = key.partition("/")
        entries = self._spaces.get(space)
        return entries.get(name) if entries else None

    def add(self, space: str, watcher: Watcher) -> None:
        self.watchers.setdefault(space, []).append(watcher)
        for name, held in self._spaces.setdefault(space, {}).items():
            watcher(name, held[1:])
        self._held_back[space] = {}

    def follow(self, entries: Iterable[Logged]) -> None:
        """Apply what comes next. The same entries may arrive on two connections."""
        for entry in entries:
            if entry.after == self.position:
                self.position = entry.id
                for key, held in _changes(entry.changes):
                    space, _, name = key.partition("/")
                    if space in self._held_back:
                        self._held_back[space][name] = held
                    elif space in self._spaces:
                        self._announce(space, name, held)

    def start_over(self, head: bytes) -> None:
        """The log no longer leads on from here, so every space must be scanned again."""
        self.position = head
        self._held_back = {space: {} for space in self.watchers}

    def load(self, space: str, scanned: dict[str, bytes]) -> None:
        """Announce how a scan differs from the copy."""
        known = self._spaces[space]
        current = dict.fromkeys(known, ABSENT) | scanned | self._held_back.pop(space)
        for name, held in current.items():
            if known.get(name, ABSENT) != held:
                self._announce(space, name, held)

    def _announce(self, space: str, name: str, held: bytes) -> None:
        if held.startswith(_KEPT):
            self._spaces[space][name] = held
        else:
            self._spaces[space].pop(name, None)
        for watcher in self.watchers[space]:
            try:
                watcher(name, value_of(held))
            except Exception:
                log.exception('a watcher of "%s" failed', space)


def _changes(packed: bytes) -> Iterator[tuple[str, bytes]]:
    end = 0
    while end < len(packed):
        key_size, value_size = _SIZES.unpack_from(packed, end)
        middle = end + _SIZES.size + key_size
        end = middle + value_size
        yield key_text(packed[middle - key_size : middle]), packed[middle:end]
