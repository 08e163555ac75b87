"""The `[shop]` section."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, Field
from yarl import URL

from ce_gateway import ConfigError
from ce_gateway.gateway import Config, configured_apps
from ce_gateway.settings import BaseUrl, Section, http_url


def _origin(url: str) -> str:
    if URL(url).path != "/":
        raise ValueError('must have no path, as in "https://shop.example.com"')
    return url


def _page(url: str) -> str:
    """Any other scheme could run as a script when it is clicked."""
    http_url(url.partition("#")[0])
    return url.strip()


class ShopSettings(Section):
    """Web pages on which buyers see prices, pay, and manage their keys."""

    name: str | None = Field(None, min_length=1, max_length=100)
    """The heading of each page. The host's name by default."""
    contact: str | None = Field(None, min_length=1, max_length=500)
    """An email address, a URL or any text. It is in the footer."""
    terms_url: Annotated[str, AfterValidator(_page)] | None = None
    """Your terms. The footer and the card form link to them."""
    url: Annotated[BaseUrl, AfterValidator(_origin)] | None = None
    """A host of the shop's own, such as `https://shop.example.com`, so that no app's page can read
    buyers' keys. It is required where runners can register."""


def host_of(url: str) -> str:
    return (URL(url).raw_host or "").rstrip(".")


def check_host(config: Config, settings: ShopSettings) -> None:
    """A page can read the keys that any other page of its origin has kept in the browser."""
    if (orchestrator := config.core.orchestrator) is None:
        return
    if settings.url is None:
        if orchestrator.bootstrap_secret is not None:
            raise ConfigError(
                "shop.url: runners can register here, and their pages could read buyers' keys; "
                'give the shop a host of its own, such as url = "https://shop.example.com"'
            )
        return
    urls = {
        "service_url": orchestrator.service_url or f"http://{orchestrator.listen}",
        "runner_service_url": orchestrator.runner_service_url,
        "api_origin_url": orchestrator.api_origin_url,
    }
    taken = [(f"orchestrator.{key}", host_of(url)) for key, url in urls.items() if url]
    for name, app in configured_apps(config).items():
        taken += [(f'the app "{name}"', host) for host in app.hosts if "*" not in host]
    if template := orchestrator.proxy_url_template:
        host = template.lower().split("/")[2].partition(":")[0].replace("{proxy}", "*")
        if host.count(".") == host_of(settings.url).count("."):
            taken.append(("orchestrator.proxy_url_template", host))
    for place, host in taken:
        if fnmatchcase(host_of(settings.url), host):
            raise ConfigError(f"shop.url: {place} has this host too; the shop needs one of its own")
