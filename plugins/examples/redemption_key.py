"""Have redemptions signed by a key in another process, which signs nothing else.

Start it with `python redemption_key.py KEYSTORE PASSWORD_FILE BROKER_ADDRESS redemption.sock` in
the gateway's `data_dir`, and set `tickets.redeemer` to the key's address.
"""

import asyncio
import json
import os
import socketserver
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.settings import read_text
from ce_gateway_tickets.keystore import read_keystore

#: The selector of the broker's redeemWinningTicket.
REDEEM = "0xec8b3cb6"

socket_path: Path


@hookimpl
def startup(gateway: Gateway) -> None:
    global socket_path
    socket_path = gateway.data_dir / "redemption.sock"


@hookimpl
async def sign_redemption(transaction: Mapping[str, Any]) -> bytes:
    reader, writer = await asyncio.open_unix_connection(socket_path)
    with closing(writer):
        writer.write(json.dumps(transaction).encode() + b"\n")
        return await reader.read()


def hold_key(keystore: str, password_file: str, broker: str, socket: str) -> None:
    key = read_keystore(Path(keystore), read_text(Path(password_file)).strip())

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            asked = json.loads(self.rfile.readline(1 << 16))
            what = asked["to"].lower(), asked["data"][:10], asked["value"]
            if what == (broker.lower(), REDEEM, 0):
                asked |= {name: bytes.fromhex(asked[name][2:]) for name in ("to", "data")}
                self.wfile.write(asyncio.run(key.sign_transaction(asked)))

    os.umask(0o077)
    Path(socket).unlink(missing_ok=True)
    socketserver.UnixStreamServer(socket, Handler).serve_forever()


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    hold_key(*sys.argv[1:])
