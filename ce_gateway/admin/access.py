"""The admin API's token."""

import logging
import secrets
from pathlib import Path

from aiohttp import web

from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.runtime.ids import same_secret
from ce_gateway.settings import read_text, write_secret
from ce_gateway.settings.core import ADMIN_TOKEN_FILE

log = logging.getLogger(__name__)


class Access:
    """It takes no lock on `data_dir`, which roles that keep nothing else may share."""

    def __init__(self, data_dir: Path) -> None:
        self._token, file = "", data_dir / ADMIN_TOKEN_FILE
        try:
            if not file.exists():
                write_secret(file, secrets.token_urlsafe(32).encode() + b"\n", replace=False)
        except ConfigError as error:
            if not file.exists():
                log.warning("the admin API is closed, since it has no token: %s", error)
                return
        try:
            self._token = read_text(file).strip()
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if not self._token:
            raise ConfigError(f"{file} is empty; delete it, and a new token is made")

    def require(self, request: web.BaseRequest) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not same_secret(token.strip(), self._token):
            text = f'send "Authorization: Bearer" and the token in data_dir/{ADMIN_TOKEN_FILE}'
            raise Refusal(401, text, reason="admin_token", headers={"WWW-Authenticate": "Bearer"})
