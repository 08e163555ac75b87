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
    paths: tuple[LocalPath, ...] = ()
    disable: tuple[str, ...] = ()


class LogSettings(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    format: Annotated[Literal["text", "json"], AnyCase] = "text"
    access: bool = False


class AdminSettings(Listener):
    listen: ListenAddress = written("127.0.0.1:8936")


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|https?://[a-z0-9_.:\[\]-]+/?", text):
        raise ValueError('must be "*", or an origin with no path, such as "https://app.example"')
    return text if text == "*" else str(URL(text).origin())


class CorsSettings(Section):
    origins: tuple[Annotated[str, AnyCase, AfterValidator(_origin)], ...] = Field(min_length=1)
    credentials: bool = False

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
    trusted_proxies: Grants = ()
    hosts: tuple[Annotated[str, AnyCase, AfterValidator(_host_name)], ...] = ()
    ca_file: LocalPath | None = None
    max_streams: int = Field(50_000, ge=1)
    max_buffered_body: Size = written("16MiB")
    max_buffered_total: Size = written("1GiB")
    request_header_timeout: Interval = written("5s")
    buffered_body_timeout: Interval = written("60s")
    response_header_timeout: Duration = written("10m")
    write_timeout: Duration = written("60s")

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
    segments: int = Field(5, ge=2, le=10_000)
    max_segment: Size = written(10_000_000)
    max_memory: Size = written("1GiB")
    max_channels: int = Field(30_000, ge=1)
    upload_timeout: Interval = written("60s")
    drain: Duration = written("10s")


class PoolSettings(Section):
    capacity: int = Field(ge=1, le=10_000)
    runners: tuple[str, ...] = ()
    apps: tuple[str, ...] = ()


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
    listen: ListenAddress = written("127.0.0.1:8935")
    service_url: BaseUrl | None = None
    runner_service_url: BaseUrl | None = None
    api_origin_url: BaseUrl | None = None
    proxy_url_template: Annotated[str, AfterValidator(_template)] | None = None
    bootstrap_secret: SecretStr | None = None
    runners_file: LocalPath | None = None
    runner_grants: Grants = ()
    session_proxy_grants: Grants = ()
    health_grants: Grants = ()
    heartbeat_interval: Interval = written("5s")
    heartbeat_ttl: Interval = written("30s")
    session_idle_timeout: Duration = written("10m")
    drain_timeout: Interval = written("12h")
    excluded_headers: tuple[Annotated[str, AfterValidator(_header_pattern)], ...] = ()
    excluded_cookies: tuple[Annotated[str, AfterValidator(_cookie_name)], ...] = ()
    store_grace: Interval = written("60s")
    max_runners: int = Field(1024, ge=1)
    max_sessions: int = Field(100_000, ge=1)
    pools: dict[str, PoolSettings] = Field(default_factory=dict)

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
    id: _RunnerId | None = None
    headers_file: LocalPath | None = None


class AppRunner(_RunnerKeys):
    url: _AppUrl


class JobSettings(Section):
    """Work that outlasts its call. The `pricing` plugin checks these further, and applies them."""

    started_by: str
    id: str
    paths: tuple[str, ...] = Field(min_length=1, max_length=100)
    failed: str | None = None
    keep: Interval = written("7d")


class AppKeys(Section):
    """What `[sidecar]` and each of `[apps]` have in common."""

    preserve_host: bool = False
    price: Amount = written("0")
    unit: Annotated[Literal["hour", "fixed"], AnyCase] = "hour"
    health_url: str | None = None
    max_wait: Duration = written("30s")
    max_queue: int = Field(10_000, ge=1, le=1_000_000)
    max_queue_per_payer: int = Field(1000, ge=1, le=1_000_000)
    repeatable: bool = False
    hosts: tuple[Annotated[str, AnyCase, AfterValidator(_host_name)], ...] = Field(
        (), max_length=100
    )
    paths: tuple[Annotated[str, AfterValidator(_app_path)], ...] = Field((), max_length=100)
    jobs: tuple[JobSettings, ...] = Field((), max_length=100)

    @model_validator(mode="after")
    def _price_has_a_unit(self) -> Self:
        if self.price and "unit" not in self.model_fields_set:
            price = decimal_text(self.price, MAX_DIGITS)
            raise ValueError(f'price = "{price}" needs a unit: "fixed" for each call, or "hour"')
        return self


class SidecarSettings(AppKeys, _RunnerKeys):
    """What `run --app` sets: one app, with one runner."""

    app: _AppUrl
    name: Annotated[str, AfterValidator(_app_name)] = Field("app", min_length=1, max_length=256)


class AppSettings(AppKeys):
    runners: tuple[AppRunner, ...] = Field((), max_length=10_000)


class EdgeRoute(Section):
    prefix: Annotated[str, AfterValidator(_prefix)] = "/"
    host: Annotated[str, AnyCase] = ""
    upstream: Annotated[str, AfterValidator(_upstream)]
    preserve_host: bool = False


class EdgeSettings(Listener):
    listen: ListenAddress = written("127.0.0.1:8080")
    routes: tuple[EdgeRoute, ...] = Field(min_length=1, max_length=1000)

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
    shutdown_timeout: Duration = written("15s")
    settle_interval: Interval = written("2s")
    plugins: PluginSettings = written({})
    log: LogSettings = written({})
    proxy: ProxySettings = written({})
    trickle: TrickleSettings = written({})
    admin: AdminSettings | None = None
    orchestrator: OrchestratorSettings | None = None
    sidecar: SidecarSettings | None = None
    apps: dict[_RunnerId, AppSettings] = Field(default_factory=dict, max_length=1000)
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
        if ours := self.orchestrator:
            template = (ours.proxy_url_template or "").replace("{proxy}", "*")
            urls = ours.service_url, ours.runner_service_url, ours.api_origin_url, template
            names |= {host_name(url.split("/")[2]) for url in urls if url}
        return names - {""}
