"""Keep-alive connections to upstreams."""

import asyncio
import base64
import errno
import logging
import math
import ssl
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from urllib.parse import unquote

from ce_gateway.errors import Refusal
from ce_gateway.proxy.destinations import Guard, Purpose
from ce_gateway.proxy.http1.app_side import Upstream, UpstreamFailed
from ce_gateway.runtime.logs import Warnings
from ce_gateway.settings import http_url

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 10.0
# Under gunicorn's 2 s, the shortest keep-alive in common use, so that we close first.
MAX_IDLE_SECONDS = 1.5
MAX_IDLE_PER_TARGET = 1024


class Target:
    """An upstream URL, parsed once. `headers` replace any that the client sent by those names."""

    __slots__ = (
        "authority",
        "headers",
        "host",
        "key",
        "path",
        "patience",
        "port",
        "preserve_host",
        "purpose",
        "query",
        "tls",
    )

    def __init__(
        self,
        url: str,
        purpose: Purpose,
        headers: tuple[tuple[str, str], ...] = (),
        preserve_host: bool = False,
        patient: bool = False,
    ) -> None:
        parsed = http_url(url)
        self.preserve_host = preserve_host
        #: Its answers may be long-polls, so `response_header_timeout` does not apply.
        self.patience = math.inf if patient else 0.0
        self.purpose = purpose
        self.tls = parsed.scheme == "https"
        self.host = parsed.raw_host or ""
        self.port = parsed.port or 0
        self.authority = parsed.raw_authority.rpartition("@")[2]
        self.path = parsed.raw_path.rstrip("/")
        self.query = parsed.raw_query_string
        if parsed.raw_user:
            login = unquote(f"{parsed.raw_user}:{parsed.raw_password or ''}").encode()
            headers = (("Authorization", f"Basic {base64.b64encode(login).decode()}"), *headers)
        self.headers = headers
        # A connection allowed for one purpose must not be borrowed for another.
        self.key = f"{purpose.name} {purpose.setting} {parsed.scheme} {self.authority}"

    def with_query(self, app_path: str) -> str:
        """The URL's own query goes before the client's."""
        path, _, query = app_path.partition("?")
        return f"{path}?{self.query}{'&' if query else ''}{query}"


class Pool:
    def __init__(self, guard: Guard, tls: Callable[[], ssl.SSLContext]) -> None:
        self._guard = guard
        self._tls = tls
        self._warnings = Warnings(log)
        self._idle: defaultdict[str, list[Upstream]] = defaultdict(list)
        self.connections: set[Upstream] = set()

    def reuse(self, target: Target, now: float) -> Upstream | None:
        idle = self._idle[target.key]
        while idle:
            upstream = idle.pop()
            if upstream.reusable and now - upstream.idle_since < MAX_IDLE_SECONDS:
                return upstream
            upstream.transport.abort()
        return None

    async def connect(self, target: Target) -> Upstream:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT * (2 if target.tls else 1)):
                *others, last = await self._guard.permitted(
                    target.purpose, target.host, target.port
                )
                for ip in others:
                    try:
                        async with asyncio.timeout(CONNECT_TIMEOUT / (len(others) + 1)):
                            return await self._dial(target, str(ip))
                    except OSError:
                        continue
                return await self._dial(target, str(last))
        except ssl.SSLError as error:
            self._warnings.warn(f"TLS to {target.authority} failed: {error}; see proxy.ca_file")
            raise UpstreamFailed("tls", "the TLS handshake with the app failed") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Refusal(503, "too many open streams", reason="too_many_streams") from None
            cause = error.strerror or "no answer in time"
            self._warnings.warn(f"cannot reach {target.authority}: {cause}; is the app running?")
            raise UpstreamFailed("unreachable", "the app cannot be reached") from None

    def give_back(self, target: Target, upstream: Upstream, now: float) -> None:
        idle = self._idle[target.key]
        if len(idle) < MAX_IDLE_PER_TARGET:
            upstream.idle_since = now
            idle.append(upstream)
        else:
            upstream.transport.abort()

    def sweep(self) -> None:
        """Close idle connections and time out silent apps: cheaper than a timer per request."""
        now = perf_counter()
        for key, idle in list(self._idle.items()):
            while idle and now - idle[0].idle_since >= MAX_IDLE_SECONDS:
                idle.pop(0).transport.abort()
            if not idle:
                del self._idle[key]
        for upstream in [each for each in self.connections if 0 < each.deadline <= now]:
            upstream.fail(UpstreamFailed("timeout", "the app sent no response headers in time"))

    def close(self) -> None:
        for upstream in list(self.connections):
            upstream.transport.abort()

    async def _dial(self, target: Target, ip: str) -> Upstream:
        _, upstream = await asyncio.get_running_loop().create_connection(
            lambda: Upstream(self.connections.discard),
            ip,
            target.port,
            ssl=self._tls() if target.tls else None,
            server_hostname=target.host if target.tls else None,
        )
        if upstream.transport.is_closing():
            raise ConnectionResetError
        self.connections.add(upstream)
        return upstream
