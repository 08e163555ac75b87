"""The `[discovery]` section, and the keys that `[signer]` takes for the same job."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from ce_gateway.settings import (
    BaseUrl,
    Grants,
    Interval,
    ListenAddress,
    Listener,
    Section,
    http_url,
    written,
)

MAX_SOURCES = 1000


def _base(url: str) -> str:
    """People paste the URL that they tried with curl."""
    return url.removesuffix("/discovery") if http_url(url).path.endswith("/discovery") else url


def _sources(urls: tuple[str, ...]) -> tuple[str, ...]:
    distinct = tuple(dict.fromkeys(map(_base, urls)))
    if len(distinct) > MAX_SOURCES:
        raise ValueError(f"must list at most {MAX_SOURCES} URLs")
    return distinct


Sources = Annotated[tuple[BaseUrl, ...], AfterValidator(_sources)]


def _outlasts(max_age: float | None, interval: float, prefix: str) -> None:
    if max_age is not None and max_age <= interval:
        raise ValueError(
            f"{prefix}max_age must be longer than {prefix}refresh_interval, "
            "or runners would vanish between polls"
        )


def check_webhook(name: str, url: SecretStr | None, headers: SecretStr | None) -> None:
    """Raises ValueError, with a message that quotes neither secret."""
    if url is None:
        if headers:
            raise ValueError(f"{name}_headers_file needs {name}_file")
        return
    try:
        if http_url(url.get_secret_value()).user is not None:
            raise ValueError("must have no user name; put credentials in the headers file")
    except ValueError as error:
        raise ValueError(f"the URL in {name}_file {error}") from None


class DiscoverySettings(Listener):
    """Polls many orchestrators, and serves their runners in one list."""

    listen: ListenAddress = written("127.0.0.1:8939")
    nodes: Sources = ()
    """The sources: up to 1,000 URLs of orchestrators or discovery services. `/discovery` is added
    if it is missing. A poll has 3 s and follows no redirect."""
    grants: Grants = ()
    """The private addresses that may be polled. The runners that are listed need no grant."""
    refresh_interval: Interval = written("5m")
    """The pause between polls of a source. While there is no runner at all, the pause starts at a
    quarter of a second and doubles up to 5 s. Otherwise, that of a source that has never answered
    doubles up to this."""
    max_failed_refreshes: int = Field(6, ge=0)
    """After this many failed polls in a row, a source is evicted: its runners are dropped, but it
    is still polled. 0 acts as 1."""
    max_age: Interval | None = None
    """A record is dropped when its `observed_at` is this old. The default is `refresh_interval`
    times one more than `max_failed_refreshes`, and at least 15 minutes. If records come through a
    chain of services, set it above the sum of their intervals."""
    accept_undated: bool = False
    """Take records with no `observed_at`, as go-livepeer's are, and date them by the poll."""
    advertise_nodes: bool = True
    """Begin the list with an entry that names the sources."""
    advertise_runners: bool = True
    """Include the runners. With both off, nothing is polled."""

    @model_validator(mode="after")
    def _records_outlast_polls(self) -> Self:
        _outlasts(self.max_age, self.refresh_interval, "")
        return self


class SignerListingSettings(Section):
    """Mixed into the section of a role that serves `/discover-orchestrators`."""

    orchestrators: Sources = ()
    """Where runners are found: up to 1,000 URLs, as in `discovery.nodes`. A poll has 5 s and
    follows 10 redirects, each checked against the grants."""
    discovery_grants: Grants = ()
    """The private addresses that may be polled."""
    discovery_refresh_interval: Interval = written("5m")
    """The pause between polls of a source, as in `discovery.refresh_interval`."""
    discovery_max_failed_refreshes: int = Field(6, ge=0)
    """After this many failed polls in a row, a source's runners are dropped. 0 acts as 1."""
    discovery_max_age: Interval | None = None
    """A record is dropped when its `observed_at` is this old, as in `discovery.max_age`."""
    discovery_accept_undated: bool = False
    """Take records with no `observed_at`, as go-livepeer's are, and date them by the poll."""
    orchestrator_webhook: SecretStr | None = None
    """The URL of a webhook that lists the sources, in place of `orchestrators`. It has 3 s and 8
    MiB, may not redirect, and needs no grant. If it fails, the last list is kept."""
    orchestrator_webhook_headers: SecretStr | None = None
    """Headers to send to that webhook, written as in `auth_webhook_headers_file`."""
    orchestrator_webhook_refresh_interval: Interval = written("5m")
    """How often that webhook is asked."""

    @model_validator(mode="after")
    def _sources_are_usable(self) -> Self:
        _outlasts(self.discovery_max_age, self.discovery_refresh_interval, "discovery_")
        if self.orchestrator_webhook and self.orchestrators:
            raise ValueError("set orchestrators or orchestrator_webhook_file, not both")
        check_webhook(
            "orchestrator_webhook", self.orchestrator_webhook, self.orchestrator_webhook_headers
        )
        return self
