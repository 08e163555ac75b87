"""CPU per 1 KiB request, beside nginx, Caddy and mitmproxy, and with a large fleet."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.loads import small_requests
from benchmarks.measure import Result
from benchmarks.turns import interleaved

WAYS = {"sidecar": 0.62, "session": 0.62, "edge": 0.62, "single-shot": 1}
FLEET = "session, among 10,000 on 256 runners"


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        app = stack.enter_context(peers.app(folder))
        starts = {
            "nginx": peers.nginx(folder, app),
            "Caddy": peers.caddy(folder, app),
            "mitmproxy": peers.mitmproxy(folder, app),
            **{way: peers.ours(folder, app, way) for way in WAYS},
            FLEET: peers.ours(folder, app, "session", runners=256, sessions=10_000),
        }
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        cost = interleaved(running, small_requests, rounds=7)
    for name in running:
        yield Result(f"1 KiB request: {name}", cost.of(name) * 1e6, "µs")
    for way, limit in WAYS.items():
        yield Result(f"{way} / Caddy", cost.ratio(way, "Caddy"), "x", at_most=limit)
    for way in ("sidecar", "session", "edge"):
        yield Result(f"mitmproxy / {way}", cost.ratio("mitmproxy", way), "x", at_least=15)
    yield Result("large fleet / one session", cost.ratio(FLEET, "session"), "x", at_most=1.2)
