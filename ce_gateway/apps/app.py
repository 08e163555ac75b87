"""The apps at the gateway's root, and which of them a request is for."""

from collections.abc import Iterable
from typing import NamedTuple

from ce_gateway.addresses.hosts import host_name
from ce_gateway.addresses.paths import strip_prefix
from ce_gateway.apps.runner import Runner
from ce_gateway.errors import Refusal


class App(NamedTuple):
    """What is sold: a name, and the runner that serves it at its price."""

    name: str
    runner: Runner
    #: It gets the requests that match one of each. Either may be empty, to match all.
    hosts: tuple[str, ...]
    paths: tuple[str, ...]


class Apps:
    """A request goes by its host, then by the longest path, then to the app that names neither."""

    def __init__(self, apps: Iterable[App] = ()) -> None:
        routes = [
            (host, path, app)
            for app in apps
            for host in app.hosts or ("",)
            for path in app.paths or ("",)
        ]
        routes.sort(key=lambda each: (not each[0], "*" in each[0], -len(each[0]), -len(each[1])))
        self._routes = routes
        #: The app that gets every request, as a sidecar's does.
        self.only = routes[0][2] if len(routes) == 1 and routes[0][:2] == ("", "") else None

    def match(self, authority: str, path: str) -> App:
        name = host_name(authority)
        for host, prefix, app in self._routes:
            is_host = name.endswith(host[1:]) if host[:1] == "*" else host in ("", name)
            if is_host and (not prefix or strip_prefix(path, prefix) is not None):
                return app
        text = "no app is served at this host and path" if self._routes else "no such route"
        raise Refusal(404, text, reason="no_route")
