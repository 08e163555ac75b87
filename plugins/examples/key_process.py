"""Keep the signer's key in another process, and ask it for signatures over a Unix socket.

Start that process with `python key_process.py KEYSTORE PASSWORD_FILE SOCKET`, and give the
gateway `[key_process] socket`. A KMS or an HSM fits in the same place.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from aiohttp import web

from ce_gateway import ConfigError, Refusal, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import LocalPath, Section, read_text


class Settings(Section):
    socket: LocalPath


def socket_path(config: Config) -> str:
    if (settings := config.section(Settings)) is None:
        raise ConfigError("key_process: add a [key_process] section with socket")
    return str(settings.socket)


client: aiohttp.ClientSession


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"key_process": Settings}


@hookimpl
def check_settings(config: Config) -> None:
    socket_path(config)


@hookimpl
def restarts_on_reload() -> bool:
    """No, since the signer learns its address only once, and a reload keeps `client`."""
    return False


@hookimpl
def startup(gateway: Gateway) -> None:
    global client
    client = aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket_path(gateway.config)),
        timeout=aiohttp.ClientTimeout(5),
        raise_for_status=True,
    )
    gateway.on_close(client.close)


@hookimpl
async def sign_ticket(messages: Sequence[bytes]) -> list[bytes]:
    try:
        async with client.post("http://key/sign", json=[each.hex() for each in messages]) as reply:
            return [bytes.fromhex(signature) for signature in await reply.json()]
    except (aiohttp.ClientError, TimeoutError):
        raise Refusal(503, "the key process does not answer", reason="key_unavailable") from None


def hold_key(keystore: str, password_file: str, socket: str) -> None:
    from ce_gateway_tickets.keystore import read_keystore

    key = read_keystore(Path(keystore), read_text(Path(password_file)).strip())

    # `sign` adds the EIP-191 prefix here, so the gateway can never get a transaction signed.
    async def sign(request: web.Request) -> web.Response:
        messages = map(bytes.fromhex, await request.json())
        return web.json_response([key.sign(message).hex() for message in messages])

    app = web.Application(client_max_size=16 << 20)
    app.router.add_post("/sign", sign)
    os.umask(0o077)
    web.run_app(app, path=socket)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        hold_key(*sys.argv[1:])
    except ValueError as error:
        sys.exit(str(error))
