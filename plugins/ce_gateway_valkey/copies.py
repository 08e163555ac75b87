"""Backup and restore on Valkey: every entry out as of one moment, or in at one stroke."""

import os
import struct
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from ce_gateway import ConfigError
from ce_gateway.store import Row
from ce_gateway_valkey.server import FAULTS, Server

_ROW = struct.Struct(">IIq")


class Copies:
    """One run of the steps in copies.lua."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._token = os.urandom(8).hex()
        self._script = server.script((files(__package__) / "copies.lua").read_text())

    async def revision(self) -> bytes:
        revision: bytes = await self._step("revision")
        return revision

    async def snapshot(self) -> AsyncGenerator[list[Row], None]:
        """Writers go on, and set aside what they overwrite."""
        if not await self._step("begin_snapshot"):
            raise ConfigError("another backup or restore is reading Valkey; try again in 30 s")
        try:
            spaces = [key.partition(b":space:")[2] for key in await self._server.keys("space:*")]
            steps = [("unchanged", [space]) for space in spaces if space != b"_writer"]
            for step, arguments in (*steps, ("changed", [])):
                cursor = None
                while cursor != b"0":
                    if not (page := await self._step(step, *arguments, cursor or 0)):
                        raise ConfigError("Valkey has dropped the snapshot half way; try again")
                    cursor = page[0]
                    yield list(_unpacked(page[1]))
        finally:
            with suppress(*FAULTS):
                await self._step("end_snapshot")

    async def replace(self, pages: Iterable[list[Row]], revision: bytes) -> None:
        server, count = self._server, 0
        await server.remove("incoming:*")  # What an interrupted restore has left.
        try:
            for rows in pages:
                await self._step("load", b"".join(map(_packed, rows)))
                count += len(rows)
            patterns = "space:*", "order:*", f"incoming:{self._token}:*"
            keys = [key for pattern in patterns for key in await server.keys(pattern)]
            if not await self._step("swap", revision, count, keys=keys):
                raise ConfigError(
                    "Valkey was written to meanwhile, so nothing is restored; "
                    "stop every replica, and try again"
                )
        finally:
            with suppress(*FAULTS):
                await server.remove(f"incoming:{self._token}:*")

    async def _step(self, name: str, *arguments: object, keys: Sequence[bytes] = ()) -> Any:
        return await self._script(keys, (self._server.prefix, name, self._token, *arguments))


def _packed(row: Row) -> bytes:
    key, value, keep_until = row
    return _ROW.pack(len(key), len(value), -1 if keep_until is None else keep_until) + key + value


def _unpacked(packed: bytes) -> Iterator[Row]:
    end = 0
    while end < len(packed):
        key_size, value_size, keep_until = _ROW.unpack_from(packed, end)
        middle = end + _ROW.size + key_size
        end = middle + value_size
        key, value = packed[middle - key_size : middle], packed[middle:end]
        yield key, value, None if keep_until < 0 else keep_until
