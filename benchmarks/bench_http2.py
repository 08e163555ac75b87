"""CPU per 1 KiB request from HTTP/2 clients to an HTTP/1.1 app, beside Caddy."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import app, peers
from benchmarks.measure import Result
from benchmarks.peers import Peer
from benchmarks.turns import interleaved

REQUESTS = 30_000
#: As many requests at once as the HTTP/1.1 benchmark has.
CONNECTIONS, STREAMS = 8, 8


def multiplexed_requests(peer: Peer) -> float:
    options = [f"-n{REQUESTS}", f"-c{CONNECTIONS}", f"-m{STREAMS}", "-t1"]
    command = [peers.program("h2load"), *options, f"{peer.urls[0]}/small"]
    report = subprocess.check_output(command, text=True, timeout=600)
    wanted = ("protocol: h2c", f"codes: {REQUESTS} 2xx", rf"\({REQUESTS * len(app.SMALL)}\) data")
    if not all(re.search(each, report) for each in wanted):
        raise RuntimeError(f"wrong answers from {peer.urls[0]}:\n{report}")
    return REQUESTS


def run(folder: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        upstream = stack.enter_context(peers.app(folder))
        running = {
            "Caddy": stack.enter_context(peers.caddy(folder, upstream, h2c=True)),
            "session": stack.enter_context(peers.ours(folder, upstream)),
        }
        cost = interleaved(running, multiplexed_requests)
    for name in running:
        yield Result(f"HTTP/2 request: {name}", cost.of(name) * 1e6, "µs")
    yield Result("HTTP/2 session / Caddy", cost.ratio("session", "Caddy"), "x", at_most=0.7)
