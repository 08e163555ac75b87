"""Opens what an earlier release stored. What lapses is put off, so tests hold in any year."""

import json
import sqlite3
from contextlib import closing

from tests.support.valkey import ValkeyServer

KEPT_FOR_EVER = "9999999999"


async def restored(kind, saved, stack):
    """The sections for a gateway on the copy in `saved`. `kind` is sqlite or valkey."""
    if kind == "sqlite":
        with closing(sqlite3.connect(saved / "data_dir" / "state.sqlite")) as db, db:
            db.execute(f"UPDATE entries SET keep_until = {KEPT_FOR_EVER} WHERE keep_until")
        return {"data_dir": saved / "data_dir"}
    server = ValkeyServer(saved / "valkey")
    stack.push_async_callback(server.kill)
    await server.start()
    for command in map(json.loads, (saved / "valkey.jsonl").read_text().splitlines()):
        if command[0] == "ZADD" and any(map(int, command[2::2])):
            command[2::2] = [KEPT_FOR_EVER] * len(command[2::2])
        await server.command(command[0], *(word.encode("latin-1") for word in command[1:]))
    return server.sections() | {"data_dir": saved / "empty"}
