"""The apps at the gateway's root, and which of them a request is for."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from ce_gateway.addresses.hosts import host_name
from ce_gateway.apps.choice import Candidates
from ce_gateway.apps.configured.static import app_spec
from ce_gateway.apps.spec import SINGLE_SHOT
from ce_gateway.errors import Refusal
from ce_gateway.flow import RunnerView
from ce_gateway.metrics import Histogram
from ce_gateway.settings.core import AppKeys


class App:
    """What is sold: a name, a price and its runners. Plugins that price it see a `RunnerView`."""

    def __init__(self, name: str, waits: Histogram) -> None:
        self.name = self.app = name
        self.mode, self.metadata = SINGLE_SHOT, ""
        self.candidates = Candidates()
        #: How many calls are in its queue, and how long calls have been there.
        self.waiting, self.waits = 0, waits
        self.failovers = 0
        #: What `flow.runner` is until a runner is chosen: its only one, or else itself.
        self.face: RunnerView = self

    def describe(self, settings: AppKeys, app_id: str) -> None:
        self.settings, self.id = settings, app_id
        self.spec = app_spec(self.name, settings)
        self.price = self.spec.price


class Apps:
    """A request goes by its host, then by the longest path, then to the app that names neither."""

    def __init__(self, apps: Iterable[App], shared_paths: Mapping[str, Sequence[str]]) -> None:
        """`shared_paths` are those that go by model, each with the apps that have models."""
        self.by_name = {app.name: app for app in apps}
        by_model = {name for names in shared_paths.values() for name in names}
        routes = [
            (host, path, app)
            for app in sorted(self.by_name.values(), key=lambda app: app.name in by_model)
            for host, path in product(app.settings.hosts or ("",), app.settings.paths or ("",))
        ]
        #: The app that gets every request, as a sidecar's does.
        self.only = routes[0][2] if len(routes) == 1 and routes[0][:2] == ("", "") else None
        routes += [("", path, self.by_name[names[0]]) for path, names in shared_paths.items()]
        routes.sort(key=lambda each: (not each[0], "*" in each[0], -len(each[0]), -len(each[1])))
        self._by_host: dict[str, dict[str, App]] = {}
        for host, path, app in routes:
            self._by_host.setdefault(host, {}).setdefault(path, app)
        self._wildcards = [host for host in self._by_host if host[:1] == "*"]
        self._longest = max((len(path) for _, path, _ in routes), default=0)

    def match(self, authority: str, path: str) -> App:
        hosts = [""]
        if len(self._by_host) > ("" in self._by_host):
            name = host_name(authority)
            hosts[:0] = name, *(each for each in self._wildcards if name.endswith(each[1:]))
        for host in hosts:
            paths = self._by_host.get(host, {})
            prefix = path[: self._longest + 1]
            while prefix and prefix not in paths:
                prefix = prefix.rpartition("/")[0]
            if prefix in paths:
                return paths[prefix]
        text = "no app is served at this host and path" if self.by_name else "no such route"
        raise Refusal(404, text, reason="no_route")
