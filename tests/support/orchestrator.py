"""An orchestrator as its runners and clients use it."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

BOOTSTRAP = "bootstrap-secret"


async def metric(http, admin_url, name, **labels):
    """The sum of the series of `livepeer_{name}` that have these labels, or None if none has."""
    text = await (await http.get(f"{admin_url}/metrics")).text()
    # Tests poll this, and the parser is slow.
    lines = [line for line in text.split("\n") if line.startswith(f"livepeer_{name}")]
    values = [
        sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == f"livepeer_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


@dataclass
class Session:
    orchestrator: "Orchestrator"
    session_id: str
    app_url: str
    control_url: str

    async def get(self, path="", **options):
        return await self.orchestrator.http.get(self.app_url + path, **options)

    async def stop(self):
        return await self.orchestrator.http.post(f"{self.control_url}/stop")

    async def callback(self, route, body=None, method="POST"):
        """Call back as the runner would, with the headers that a request gave it."""
        if not hasattr(self, "seen"):
            self.seen = (await (await self.get()).json())["headers"]
        return await self.orchestrator.http.request(
            method,
            f"{self.seen['Livepeer-Session-Control']}/{route}",
            json=body,
            headers={"Livepeer-Session-Token": self.seen["Livepeer-Session-Token"]},
        )

    async def channel(self, name="video"):
        response = await self.callback("channels", {"channels": [{"name": name}]})
        return (await response.json())["channels"][0]["url"]

    async def end_reason(self):
        """None while it is open. This is a request, so it counts as traffic."""
        return (await (await self.get()).json()).get("reason")


class Orchestrator:
    def __init__(self, urls, http, app, gateway=None):
        self.url = urls["orchestrator"]
        self.admin_url = urls.get("admin")
        self.http = http
        self.app = app
        self.gateway = gateway

    async def heartbeat(self, secret=BOOTSTRAP, **fields):
        body = {"runner_url": self.app.url, "app": "echo", "runner_id": "r1", **fields}
        body.setdefault("price_info", {"price": 0})
        headers = {"Authorization": secret}
        return await self.http.post(f"{self.url}/runners/heartbeat", json=body, headers=headers)

    async def register(self, **fields):
        response = await self.heartbeat(**fields)
        assert response.status == 200, await response.text()
        return await response.json()

    async def try_reserve(self, runner_id="r1", **options):
        return await self.http.post(f"{self.url}/apps/{runner_id}/session", **options)

    async def reserve(self, runner_id="r1", **options):
        response = await self.try_reserve(runner_id, **options)
        assert response.status == 200, await response.text()
        return Session(self, **await response.json())

    async def call(self, path="", runner_id="r1", method="GET", **options):
        return await self.http.request(method, f"{self.url}/apps/{runner_id}/app{path}", **options)

    async def runners(self, **options):
        (entry,) = await (await self.http.get(f"{self.url}/discovery", **options)).json()
        return entry["runners"]

    async def metric(self, name, **labels):
        return await metric(self.http, self.admin_url, name, **labels)

    async def skip(self, seconds):
        """Move service time on, and let the gateway act on it."""
        self.gateway.clock.advance(seconds)
        await self.gateway.orchestrator.sweep()
        await self.gateway.orchestrator.calls.review()
