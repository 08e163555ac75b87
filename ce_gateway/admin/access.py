"""Who may use the admin listener."""

import logging
import secrets

from aiohttp import web

from ce_gateway.addresses.hosts import is_ours, same_authority
from ce_gateway.errors import ConfigError, Refusal
from ce_gateway.runtime import passes
from ce_gateway.runtime.ids import same_secret
from ce_gateway.settings import read_text, write_secret
from ce_gateway.settings.core import ADMIN_TOKEN_FILE, CoreSettings

log = logging.getLogger(__name__)


class Access:
    """Checks a request's origin and token. It makes the token's file if there is none.

    It takes no lock on `data_dir`, which roles that keep nothing else may share.
    """

    def __init__(self, core: CoreSettings) -> None:
        # Elsewhere, scrapers use names that we cannot know.
        self._names = core.host_names() if core.admin and core.admin.listen.is_loopback else {"*"}
        self._token = ""
        file = core.data_dir / ADMIN_TOKEN_FILE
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

    def require_own_origin(self, request: web.BaseRequest) -> None:
        """A web page must not read it, from its own origin or by a name that resolves to us."""
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if not is_ours(host, self._names):
            text = "the Host header is not this machine's; add the name to proxy.hosts to allow it"
            raise Refusal(403, text, reason="foreign_host")
        if origin is not None and not same_authority(origin.partition("://")[2], host):
            raise Refusal(403, "requests from another Origin are refused", reason="foreign_origin")

    def require_token(self, request: web.BaseRequest) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        token = token.strip()
        is_right = same_secret(token, self._token) or passes.is_valid(token, self._token)
        if scheme.lower() != "bearer" or not is_right:
            text = f'send "Authorization: Bearer" and the token in data_dir/{ADMIN_TOKEN_FILE}'
            raise Refusal(401, text, reason="admin_token", headers={"WWW-Authenticate": "Bearer"})
