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
    listen: ListenAddress = written("127.0.0.1:8939")
    nodes: Sources = ()
    grants: Grants = ()
    refresh_interval: Interval = written("5m")
    max_failed_refreshes: int = Field(6, ge=0)
    max_age: Interval | None = None
    accept_undated: bool = False
    advertise_nodes: bool = True
    advertise_runners: bool = True

    @model_validator(mode="after")
    def _records_outlast_polls(self) -> Self:
        _outlasts(self.max_age, self.refresh_interval, "")
        return self


class SignerListingSettings(Section):
    """Mixed into the section of a role that serves `/discover-orchestrators`."""

    orchestrators: Sources = ()
    discovery_grants: Grants = ()
    discovery_refresh_interval: Interval = written("5m")
    discovery_max_failed_refreshes: int = Field(6, ge=0)
    discovery_max_age: Interval | None = None
    discovery_accept_undated: bool = False
    orchestrator_webhook: SecretStr | None = None
    orchestrator_webhook_headers: SecretStr | None = None
    orchestrator_webhook_refresh_interval: Interval = written("5m")

    @model_validator(mode="after")
    def _sources_are_usable(self) -> Self:
        _outlasts(self.discovery_max_age, self.discovery_refresh_interval, "discovery_")
        if self.orchestrator_webhook and self.orchestrators:
            raise ValueError("set orchestrators or orchestrator_webhook_file, not both")
        check_webhook(
            "orchestrator_webhook", self.orchestrator_webhook, self.orchestrator_webhook_headers
        )
        return self
