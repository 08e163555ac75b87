"""Memory per idle stream, heartbeats beside 10,000 streams, and the cost of a stalled reader."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.loads import open_requests
from benchmarks.measure import Result, resident_bytes
from benchmarks.peers import Peer
from benchmarks.trickle import new_channel

STREAMS = 10_000
EVENT = b"data: 1"


def run(folder: Path) -> Iterator[Result]:
    # A proxied stream takes two descriptors. What does not fit is made up with trickle readers.
    count = min(STREAMS, resource.getrlimit(resource.RLIMIT_NOFILE)[1] - STREAMS - 250)
    yield Result("idle SSE streams held", count, "streams")
    cost = {}
    session = partial(peers.ours, way="session")
    starts: dict[str, Callable[..., AbstractContextManager[Peer]]] = {
        "nginx": peers.nginx,
        "Caddy": peers.caddy,
        "mitmproxy": peers.mitmproxy,
        "session": session,
    }
    for name in starts:
        with peers.app(folder) as app, starts[name](folder, app) as peer:
            before = resident_bytes(peer.pid)
            # mitmproxy holds an event stream's headers back until 64 KiB have come.
            until = b"" if name == "mitmproxy" else EVENT
            with open_requests(f"{peer.urls[0]}/events", count, until):
                cost[name] = (_settled(peer.pid) - before) / count / 1024
                if name == "session":
                    yield _heartbeat(peer.urls[0], app, STREAMS - count)
        yield Result(f"idle SSE stream: {name}", cost[name], "KiB")
    yield Result("idle SSE stream / Caddy", cost["session"] / cost["Caddy"], "x", at_most=0.3)

    with peers.app(folder) as app, peers.ours(folder, app) as peer:
        before = resident_bytes(peer.pid)
        with open_requests(f"{peer.urls[0]}/download", 1, b"\r\n\r\n"):
            added = (_settled(peer.pid) - before) / (1 << 20)
    yield Result("a stalled reader of a 1 GiB body adds", added, "MiB", at_most=16)


def _heartbeat(session_url: str, app: str, readers: int) -> Result:
    root = session_url.partition("/apps/")[0]
    with open_requests(f"{new_channel(root, app)}/0", readers):
        began = time.perf_counter()
        runner = {"runner_url": app, "app": "late"}
        peers.post(f"{root}/runners/heartbeat", runner, {"Authorization": peers.SECRET})
        return Result(
            "a heartbeat beside 10,000 streams", (time.perf_counter() - began) * 1e3, "ms"
        )


def _settled(pid: int) -> int:
    last = -1
    while abs((now := resident_bytes(pid)) - last) > 1 << 20:
        last = now
        time.sleep(2)
    return now
