"""CPU per GiB and per WebSocket echo, beside nginx, Caddy and mitmproxy."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import loads, peers
from benchmarks.measure import Result
from benchmarks.turns import interleaved

WORK: list[tuple[str, loads.Load, str, float, float]] = [
    ("download", loads.download, "s/GiB", 1, 0.7),
    ("chunked download", loads.chunked_download, "s/GiB", 1, 1),
    ("upload", loads.upload, "s/GiB", 1, 1),
    ("WebSocket echo", loads.websocket_echoes, "µs", 1e6, 1.1),
]


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        app = stack.enter_context(peers.app(folder))
        running = {
            "nginx": stack.enter_context(peers.nginx(folder, app)),
            "Caddy": stack.enter_context(peers.caddy(folder, app)),
            "mitmproxy": stack.enter_context(peers.mitmproxy(folder, app)),
            "sidecar": stack.enter_context(peers.ours(folder, app)),
        }
        for work, load, unit, scale, limit in WORK:
            cost = interleaved(running, load)
            for name in running:
                yield Result(f"{work}: {name}", cost.of(name) * scale, unit)
            yield Result(f"{work} / Caddy", cost.ratio("sidecar", "Caddy"), "x", at_most=limit)
