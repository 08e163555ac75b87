"""A running gateway's admin listener, as a command uses it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import aiohttp

from ce_gateway.config import Config
from ce_gateway.errors import ConfigError
from ce_gateway.routing import encode_json
from ce_gateway.runtime import passes
from ce_gateway.settings import Address, read_text
from ce_gateway.settings.core import ADMIN_TOKEN_FILE, AdminSettings


def admin_url(config: Config) -> str:
    admin = config.core.admin or AdminSettings.model_validate({})
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(admin.listen.host, admin.listen.host)
    return f"{admin.scheme}://{Address(host, admin.listen.port)}"


def admin_pass(config: Config) -> str:
    """The admin API takes it in place of its token, for twelve hours."""
    return passes.issue(_token(config))


def _token(config: Config) -> str:
    try:
        return read_text(config.core.data_dir / ADMIN_TOKEN_FILE).strip()
    except ValueError as error:
        raise ConfigError(f"{error}; run the gateway with [admin], and give its --config") from None


def admin_session(config: Config) -> AbstractAsyncContextManager[aiohttp.ClientSession]:
    """Takes paths such as `/api/charges`, and sends the token. A fault is a `ConfigError`."""
    url = admin_url(config)
    headers = {"Authorization": f"Bearer {_token(config)}"}
    return admin_client(config, url, base_url=url, headers=headers)


@asynccontextmanager
async def admin_client(
    config: Config, url: str, **options: Any
) -> AsyncIterator[aiohttp.ClientSession]:
    """A client whose failures are a `ConfigError` that names `url`. `options` are aiohttp's."""
    connector = aiohttp.TCPConnector(ssl=config.core.proxy.client_tls())

    async def by_name(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if config.core.admin and url == admin_url(config):
            request.server_hostname = config.core.admin.supplied_name
        return await send(request)

    options |= {"connector": connector, "middlewares": [by_name]}
    try:
        async with aiohttp.ClientSession(**options) as http:
            yield http
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        raise ConfigError(
            f"no gateway answers at {url} ({cause}); is it running, with an [admin] section?"
        ) from None


async def ask_admin(config: Config, method: str, path: str, body: object = None) -> Any:
    """The answer's JSON. A refusal is a `ConfigError` with its text."""
    data = None if body is None else encode_json(body)
    async with admin_session(config) as http, http.request(method, path, data=data) as response:
        if response.content_type != "application/json":
            raise ConfigError(f"{admin_url(config)} is not a gateway's admin listener")
        answer = await response.json()
    if not response.ok:
        raise ConfigError(answer["error"])
    return answer
