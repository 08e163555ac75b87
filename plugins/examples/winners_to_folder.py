"""Leave each winning ticket in `data_dir/winners`, for another program to redeem.

Set `tickets.recipient`; the gateway then needs no key. Any account can send a file's `calldata` to
the ticket broker, in the ticket's round or the next.
"""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ce_gateway import hookimpl
from ce_gateway.gateway import Gateway
from ce_gateway.settings import write_secret

folder: Path


@hookimpl
def startup(gateway: Gateway) -> None:
    global folder
    folder = gateway.data_dir / "winners"


@hookimpl
async def settle_winner(ticket: Mapping[str, Any]) -> None:
    # On disk before this returns, since the winner is not offered again after that.
    file = folder / f"{ticket['hash']}.json"
    await asyncio.to_thread(write_secret, file, json.dumps(ticket).encode())
