"""The core's configuration sections."""

import re
import ssl
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator
from yarl import URL

from ce_gateway.addresses.hosts import host_name
from ce_gateway.addresses.paths import climbs, strip_prefix
from ce_gateway.addresses.target import TOKEN
from ce_gateway.addresses.template import ProxyTemplate
from ce_gateway.addresses.urls import as_http, base_url, socket_path
from ce_gateway.money import MAX_DIGITS, decimal_text
from ce_gateway.settings import (
    Amount,
    AnyCase,
    BaseUrl,
    Duration,
    Grants,
    Interval,
    ListenAddress,
    Listener,
    LocalPath,
    Section,
    Size,
    http_url,
    written,
)

ADMIN_TOKEN_FILE = "admin.token"
#: Where the API is, on a gateway that has apps at its root.
API_BASE = "/_ce"
RUNNER_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}")


class PluginSettings(Section):
    """Which plugins run."""

    paths: tuple[LocalPath, ...] = ()
    """Your own plugins: `.py` files, or folders of them."""
    disable: tuple[str, ...] = ()
    """Plugins to leave out, named as `ce-gateway plugins` lists them."""


class LogSettings(Section):
    """The log, which goes to stderr."""

    level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    """The least grave lines to write. Libraries log nothing below `warning`."""
    format: Annotated[Literal["text", "json"], AnyCase] = "text"
    """With `json`, each line is an object with `time`, `level`, `logger` and `message`, and
    sometimes `request_id` and `exception`."""
    access: bool = False
    """Log each request, with its client, route, runner, payer and charge. The path is left out,
    since it may be a credential."""


class AdminSettings(Listener):
    """The listener for health, metrics, the console and the admin API. Health and metrics need no
    login, so keep it on loopback or a private network."""

    listen: ListenAddress = written("127.0.0.1:8936")


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|https?://[a-z0-9_.:\[\]-]+/?", text):
        raise ValueError('must be "*", or an origin with no path, such as "https://app.example"')
    return text if text == "*" else str(URL(text).origin())


class CorsSettings(Section):
    """Lets pages on other origins call the app and the gateway's own routes."""

    origins: tuple[Annotated[str, AnyCase, AfterValidator(_origin)], ...] = Field(min_length=1)
    """The pages' origins, such as `["https://app.example"]`, or `["*"]` for any."""
    credentials: bool = False
    """Let those pages send cookies. It cannot be combined with `"*"`."""

    @model_validator(mode="after")
    def _names_who_is_trusted(self) -> Self:
        if self.credentials and "*" in self.origins:
            raise ValueError('credentials would let any page act as its visitor; replace "*"')
        return self


def _host_name(text: str) -> str:
    if not re.fullmatch(r"(\*\.)?[a-z0-9_.-]+", text):
        raise ValueError('must be a name or *.name, with no port, such as "gpu.example"')
    return text


class ProxySettings(Section):
    """Applies to every request that the gateway passes on, in any role."""

    trusted_proxies: Grants = ()
    """The IPs and CIDRs whose `X-Forwarded-*` headers are believed."""
    hosts: tuple[Annotated[str, AnyCase, AfterValidator(_host_name)], ...] = ()
    """Further names by which clients reach this gateway, each a name or `*.name`. A page under any
    other name counts as foreign, since a stranger can point a name at your address."""
    ca_file: LocalPath | None = None
    """Certificate authorities to trust for upstreams, in PEM, besides the system's."""
    max_streams: int = Field(50_000, ge=1)
    """How many proxied and trickle requests may be open. The process's limit on file descriptors
    also bounds them: a proxied request takes two, and the last 200 are kept for heartbeats and
    payments, though large bodies may borrow up to 64 of those."""
    max_buffered_body: Size = written("16MiB")
    """The largest body, event or WebSocket message that a plugin can see whole."""
    max_buffered_total: Size = written("1GiB")
    """The memory for all buffered bodies, and for what waits for slow peers. Past it, the largest
    is refused or cut. The process may grow by up to three times this, since a body that is being
    rewritten exists twice."""
    request_header_timeout: Interval = written("5s")
    """The time from a request's first byte to the end of its headers."""
    buffered_body_timeout: Interval = written("60s")
    """The time to send a request body that a plugin sees whole. An upload that a price rule counts
    gets a second more for each 32 KiB that has come."""
    response_header_timeout: Duration = written("10m")
    """How long the app may stay silent after the request ends, before the client gets 504. `"0"`
    waits for ever. Trickle's long polls are exempt."""
    write_timeout: Duration = written("60s")
    """On Linux, a client that takes no byte of its answer for this long is cut. `"0"` turns that
    off."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if any(grant.port for grant in self.trusted_proxies):
            raise ValueError("trusted_proxies takes IPs and CIDRs, without ports")
        if self.ca_file:
            self.client_tls()
        return self

    def client_tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.ca_file:
            try:
                context.load_verify_locations(self.ca_file)
            except OSError as error:
                raise ValueError(f"ca_file must hold PEM certificates: {error.strerror}") from None
        return context


class TrickleSettings(Section):
    """Limits the live video that the gateway holds in memory for trickle channels."""

    segments: int = Field(5, ge=2, le=10_000)
    """How many segments a channel keeps."""
    max_segment: Size = written(10_000_000)
    """The largest segment, in bytes. A larger one gets 413."""
    max_memory: Size = written("1GiB")
    """The memory for all channels. Past it, the session that holds the most loses its oldest
    segment, even if a slow reader is still on it. Segments that are still being written go last,
    and their writers get 503."""
    max_channels: int = Field(30_000, ge=1)
    """How many channels all sessions may have together. Each replica checks this on its own view,
    so a rush can pass it slightly."""
    upload_timeout: Interval = written("60s")
    """An upload that begins and then sends nothing for this long gets 408."""
    drain: Duration = written("10s")
    """How long a closed channel's segments stay readable."""


class PoolSettings(Section):
    capacity: int = Field(ge=1, le=10_000)
    """How many sessions the pool's runners take together. Each still has its own limit."""
    runners: tuple[str, ...] = ()
    """The ids of the runners in the pool. A runner can also join by its own `pool` field."""
    apps: tuple[str, ...] = ()
    """The apps whose runners are all in the pool."""


def _template(text: str) -> str:
    return ProxyTemplate(text).text


def _header_pattern(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+\*?", text.strip()):
        raise ValueError('must be a header\'s name, which may end in "*"')
    return text.strip()


def _cookie_name(text: str) -> str:
    if not TOKEN.fullmatch(text.strip()) or "*" in text:
        raise ValueError("must be a cookie's whole name")
    return text.strip()


class OrchestratorSettings(Listener):
    """The listener that buyers call. `[sidecar]` and `[apps]` turn it on by themselves."""

    listen: ListenAddress = written("127.0.0.1:8935")
    """The address to listen on. Its flag is `--listen`."""
    service_url: BaseUrl | None = None
    """The URL that clients are given, which is the listener's by default, under the first of
    `certificates.names` if it has that certificate. The API is served under its path, the base
    path."""
    runner_service_url: BaseUrl | None = None
    """The URL that runners are given, which is `service_url` by default."""
    api_origin_url: BaseUrl | None = None
    """If set, the API answers only at this host and at `runner_service_url`'s. A runner's page on
    another host then cannot call the API as its own origin."""
    proxy_url_template: Annotated[str, AfterValidator(_template)] | None = None
    """The form of a generated proxy: a short URL that leads to a runner or a session. Write
    `https://{proxy}.gw.example` or `https://gw.example/p/{proxy}`. The default is
    `{service_url}/run/{proxy}`."""
    bootstrap_secret: SecretStr | None = None
    """The secret that a runner registers with. Without it, none can register."""
    runners_file: LocalPath | None = None
    """A file of runners that send no heartbeats. A name that does not end in `.toml` is read as
    go-livepeer's JSON."""
    runner_grants: Grants = ()
    """The private addresses that runners may have, those of the runners file included. Each is an
    IP, `IP:port`, `[IPv6]:port` or a CIDR. Private are 0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10,
    127.0.0.0/8, 169.254.0.0/16, 172.16.0.0/12, 192.0.0.0/24, 192.0.2.0/24, 192.88.99.0/24,
    192.168.0.0/16, 198.18.0.0/15, 198.51.100.0/24, 203.0.113.0/24, 224.0.0.0/4 and 240.0.0.0/4; and
    in IPv6 all outside 2000::/3, with 2001::/23, 2001:db8::/32 and 2002::/16. An IPv4-mapped
    address counts as IPv4."""
    session_proxy_grants: Grants = ()
    """The private addresses to which a runner may ask for a proxy, even its own."""
    health_grants: Grants = ()
    """The private addresses that health checks may reach."""
    heartbeat_interval: Interval = written("5s")
    """The pause between heartbeats, and between health checks."""
    heartbeat_ttl: Interval = written("30s")
    """A runner that is silent for longer is removed."""
    session_idle_timeout: Duration = written("10m")
    """A session ends after this long with no request, payment, trickle traffic or open stream. A
    trickle reader that waits counts as an open stream. `"0"` turns this off."""
    drain_timeout: Interval = written("12h")
    """How long an app keeps its sessions after its runner stops listing it."""
    excluded_headers: tuple[Annotated[str, AfterValidator(_header_pattern)], ...] = ()
    """Request headers that never reach a runner. A name may end in `*`."""
    excluded_cookies: tuple[Annotated[str, AfterValidator(_cookie_name)], ...] = ()
    """Cookies that never reach a runner, by their whole names."""
    store_grace: Interval = written("60s")
    """How long open sessions are served while the store cannot be written."""
    max_runners: int = Field(1024, ge=1)
    """How many runners may register. Each app of a runner with several counts as one."""
    max_sessions: int = Field(100_000, ge=1)
    """How many sessions may be open. Each replica checks this on its own view, so a rush can pass
    it slightly."""
    pools: dict[str, PoolSettings] = Field(default_factory=dict)
    """Capacity that several runners share, as when they use one GPU."""

    @model_validator(mode="after")
    def _ttl_outlasts_interval(self) -> Self:
        if self.heartbeat_ttl <= self.heartbeat_interval:
            raise ValueError("heartbeat_ttl must be longer than heartbeat_interval")
        return self


def _app_url(text: str) -> str:
    return text.strip() if socket_path(text) else _scheme_of(text, str(http_url(as_http(text))))


def _upstream(text: str) -> str:
    return text.strip() if socket_path(text) else _scheme_of(text, base_url(as_http(text)))


def _scheme_of(given: str, checked: str) -> str:
    return checked if as_http(given) == given else checked.replace("http", "h2c", 1)


def _prefix(text: str) -> str:
    if not re.fullmatch(r"/[!-~]*", text) or re.search(r"[?#]|//", text) or climbs(text):
        raise ValueError('must be a plain path that starts with "/", such as "/find"')
    if "*" in text:
        raise ValueError('takes no "*": a prefix such as "/api" covers all below it')
    return text.rstrip("/")


def _runner_id(text: str) -> str:
    if not RUNNER_ID.fullmatch(text):
        raise ValueError('goes into URLs: use up to 128 letters, digits and "_-."')
    return text


def _app_name(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be a name, without control characters")
    return text


def _app_path(text: str) -> str:
    if strip_prefix(path := _prefix(text), API_BASE) is not None:
        raise ValueError(f"{API_BASE} is the gateway's own")
    return path


_AppUrl = Annotated[str, AfterValidator(_app_url)]
_RunnerId = Annotated[str, AfterValidator(_runner_id)]


class _RunnerKeys(Section):
    capacity: int = Field(10_000, ge=1, le=10_000)
    """How many calls the runner takes at once. Set it to what the server runs at once, or calls
    wait inside it, where they are not taken fairly and cannot move. Its flag is `--capacity`."""
    id: _RunnerId | None = None
    """The runner's name in discovery, metrics and the accounts. By default it is the app's name and
    a digest of the URL. A sidecar's is `app`."""
    headers_file: LocalPath | None = None
    """A file of `Name: value` lines to add to each request, such as the app's own API key."""


class AppRunner(_RunnerKeys):
    url: _AppUrl
    """The server's URL. It may be `h2c://host:port` for HTTP/2 without TLS, or
    `unix:///path/to/socket`."""


class JobSettings(Section):
    """Work that outlasts its call. The `pricing` plugin checks these further, and applies them."""

    started_by: str
    """The method and path of the call whose answer has the id, such as `"POST /prompt"`. It may be
    another job's path."""
    id: str
    """An expression on `response`. It gives one id, or a list of up to 1,000."""
    paths: tuple[str, ...] = Field(min_length=1, max_length=100)
    """Where the job is read. Each has `{id}` in its path or its query. A parameter with a fixed
    value may be left out, but not changed."""
    failed: str | None = None
    """An expression on the `response` of those paths. When it first holds, in a JSON answer with a
    2xx status, the charge is given back. If one call started several jobs, each has an equal
    share."""
    keep: Interval = written("7d")
    """How long an id stays its payer's, from the start of its job."""


class AppKeys(Section):
    """What `[sidecar]` and each of `[apps]` have in common."""

    preserve_host: bool = False
    """Send the app the client's `Host`, in place of its own."""
    price: Amount = written("0")
    """The price in USD. It needs a `unit`, and a rail to collect it. With a rail on, write `"0"` if
    you mean free. Its flag is `--price`."""
    unit: Annotated[Literal["hour", "fixed"], AnyCase] = "hour"
    """What the price is for: an `hour`, which is charged by the second, or one call if it is
    `fixed`. A price needs it written out. Its flag is `--unit`."""
    health_url: str | None = None
    """A URL to check, or a path to add to the runner's. A runner gets no work until a check passes,
    and is taken out after three failures in a row. A check has 5 s and follows up to 10 redirects.
    Eight run at once."""
    max_wait: Duration = written("30s")
    """How long a call may wait for a slot, and again after each failover. `"0"` is no queue."""
    max_queue: int = Field(10_000, ge=1, le=1_000_000)
    """How many calls may wait, on each replica."""
    max_queue_per_payer: int = Field(1000, ge=1, le=1_000_000)
    """How many of them one payer or address may have."""
    repeatable: bool = False
    """Whether any request may safely run twice, so that it can move after a runner has had it. Such
    a request must state a length within `proxy.max_buffered_body`."""
    hosts: tuple[Annotated[str, AnyCase, AfterValidator(_host_name)], ...] = Field(
        (), max_length=100
    )
    """The hosts whose requests the app gets, each a name or `*.name`. Any by default."""
    paths: tuple[Annotated[str, AfterValidator(_app_path)], ...] = Field((), max_length=100)
    """The paths that the app gets, each with all below it. Any by default. The gateway keeps
    `/discovery`, `/refresh-payment` and `/_ce/` for itself."""
    jobs: tuple[JobSettings, ...] = Field((), max_length=100)
    """Work that outlasts its call, and is private to its payer."""

    @model_validator(mode="after")
    def _price_has_a_unit(self) -> Self:
        if self.price and "unit" not in self.model_fields_set:
            price = decimal_text(self.price, MAX_DIGITS)
            raise ValueError(f'price = "{price}" needs a unit: "fixed" for each call, or "hour"')
        return self


class SidecarSettings(AppKeys, _RunnerKeys):
    """What `run --app` sets: one app, with one runner."""

    app: _AppUrl
    """The app's URL. It may be `h2c://host:port` for HTTP/2 without TLS, or
    `unix:///path/to/socket`. Its flag is `--app`."""
    name: Annotated[str, AfterValidator(_app_name)] = Field("app", min_length=1, max_length=256)
    """The app's name in discovery, price rules and the accounts."""


class AppSettings(AppKeys):
    runners: tuple[AppRunner, ...] = Field((), max_length=10_000)
    """The app's servers. They may be left out if the runners file or heartbeats bring some."""


class EdgeRoute(Section):
    prefix: Annotated[str, AfterValidator(_prefix)] = "/"
    """The start of the path, matched by whole segments."""
    host: Annotated[str, AnyCase] = ""
    """A name or `*.name`, without a port. Any by default."""
    upstream: Annotated[str, AfterValidator(_upstream)]
    """The service's URL, or `unix:///path/to/socket`. Its path replaces the prefix."""
    preserve_host: bool = False
    """Send the client's `Host`. A `proxy_url_template` needs this."""


class EdgeSettings(Listener):
    """Puts several HTTP services behind one address."""

    listen: ListenAddress = written("127.0.0.1:8080")
    routes: tuple[EdgeRoute, ...] = Field(min_length=1, max_length=1000)
    """Routes for the request's exact host are tried first, then those with a wildcard, then those
    with no host. Within each group, the longest prefix wins."""

    @model_validator(mode="after")
    def _routes_differ(self) -> Self:
        seen = set()
        for route in self.routes:
            if not re.fullmatch(r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:.]+\])?", route.host):
                raise ValueError(f'routes: host "{route.host}" must be a name or *.name, no port')
            if (route.host, route.prefix) in seen:
                raise ValueError(f'routes: "{route.host}{route.prefix or "/"}" is there twice')
            seen.add((route.host, route.prefix))
        return self


class CoreSettings(Section):
    data_dir: LocalPath = written("data")
    """The folder for the gateway's state. Keep it on a local disk that lasts. A free sidecar keeps
    only the admin token there."""
    shutdown_timeout: Duration = written("15s")
    """How long SIGTERM waits for open calls and streams."""
    settle_interval: Interval = written("2s")
    """How often each rail tries to turn the payments that it holds into money."""
    plugins: PluginSettings = written({})
    log: LogSettings = written({})
    proxy: ProxySettings = written({})
    trickle: TrickleSettings = written({})
    admin: AdminSettings | None = None
    orchestrator: OrchestratorSettings | None = None
    sidecar: SidecarSettings | None = None
    """One app with one runner, served at the gateway's root. `run --app URL` is short for it."""
    apps: dict[_RunnerId, AppSettings] = Field(default_factory=dict, max_length=1000)
    """Up to 1,000 apps at the gateway's root. A request goes by its host, then by the longest path,
    and then to the app that names neither. Its path reaches the app unchanged."""
    edge: EdgeSettings | None = None
    cors: CorsSettings | None = None

    @model_validator(mode="after")
    def _jobs_stay_private(self) -> Self:
        if "pricing" in self.plugins.disable and any(a.jobs for a in self.root_apps().values()):
            raise ValueError('jobs are kept private by the plugin "pricing"; do not disable it')
        return self

    def root_apps(self) -> dict[str, SidecarSettings | AppSettings]:
        """By the names of their sections."""
        apps = {f"apps.{name}": app for name, app in self.apps.items()}
        return {**({"sidecar": self.sidecar} if self.sidecar else {}), **apps}

    def host_names(self) -> set[str]:
        """The names by which clients are meant to reach this process."""
        names = {
            *self.proxy.hosts,
            *(host for app in self.root_apps().values() for host in app.hosts),
            *(route.host for route in (self.edge.routes if self.edge else ())),
        }
        for listener in (self.orchestrator, self.edge, self.admin):
            names.update(listener.supplied_names if listener else ())
        if ours := self.orchestrator:
            template = (ours.proxy_url_template or "").replace("{proxy}", "*")
            urls = ours.service_url, ours.runner_service_url, ours.api_origin_url, template
            names |= {host_name(url.split("/")[2]) for url in urls if url}
        return names - {""}
