"""CPU per 1 KiB request, beside nginx, Caddy and mitmproxy, and with a large fleet."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.loads import small_requests
from benchmarks.measure import Result
from benchmarks.turns import interleaved

FLEET = "session, among 10,000 on 256 runners"


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        app = stack.enter_context(peers.app(folder))
        starts = {
            "nginx": peers.nginx(folder, app),
            "Caddy": peers.caddy(folder, app),
            "mitmproxy": peers.mitmproxy(folder, app),
            **{way: peers.ours(folder, app, way) for way in ("session", "edge", "single-shot")},
            FLEET: peers.ours(folder, app, runners=256, sessions=10_000),
        }
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        cost = interleaved(running, small_requests, rounds=9)
    for name in running:
        yield Result(f"1 KiB request: {name}", cost.of(name) * 1e6, "µs")
    for way, limit in (("session", 0.75), ("edge", 0.75), ("single-shot", 1)):
        yield Result(f"{way} / Caddy", cost.ratio(way, "Caddy"), "x", at_most=limit)
    for way in ("session", "edge"):
        yield Result(f"mitmproxy / {way}", cost.ratio("mitmproxy", way), "x", at_least=15)
    yield Result("large fleet / one session", cost.ratio(FLEET, "session"), "x", at_most=1.2)
