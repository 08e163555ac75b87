"""Where a request is sent."""

import base64
import math
import re
from urllib.parse import unquote

from ce_gateway.addresses.destination import Purpose
from ce_gateway.addresses.urls import as_http, http_url, socket_path

#: The form of a method, and of a header's name.
TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


class Target:
    """An upstream URL, parsed once. `headers` replace any that the client sent by those names."""

    def __init__(
        self,
        url: str,
        purpose: Purpose,
        headers: tuple[tuple[str, str], ...] = (),
        preserve_host: bool = False,
        long_polls: bool = False,
        tls_name: str | None = None,
    ) -> None:
        #: The path of the Unix socket that it listens on, if it does.
        self.socket = socket_path(url)
        parsed = http_url("http://localhost" if self.socket else as_http(url))
        #: Whether every request goes by HTTP/2. gRPC calls do in any case.
        self.http2 = as_http(url) != url
        self.preserve_host = preserve_host
        #: Its answers may be long-polls, so `response_header_timeout` does not apply.
        self.extra_timeout = math.inf if long_polls else 0.0
        self.purpose = purpose
        self.tls = parsed.scheme == "https"
        self.host = parsed.raw_host or ""
        #: The name that its certificate must bear.
        self.tls_name = tls_name or self.host
        self.port = parsed.port or 0
        self.authority = parsed.raw_authority.rpartition("@")[2]
        self.path = parsed.raw_path.rstrip("/")
        self.query = parsed.raw_query_string
        if parsed.raw_user:
            login = unquote(f"{parsed.raw_user}:{parsed.raw_password or ''}").encode()
            headers = (("Authorization", f"Basic {base64.b64encode(login).decode()}"), *headers)
        self.headers = headers
        # A connection must not be borrowed for another purpose, nor outlive its grant.
        self.key = f"{hash(purpose)} {parsed.scheme} {self.socket or self.authority}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    def with_query(self, app_path: str) -> str:
        """The URL's own query goes before the client's."""
        path, _, query = app_path.partition("?")
        return f"{path}?{self.query}{'&' if query else ''}{query}"
