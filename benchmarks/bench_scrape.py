"""A scrape of 1,024 idle runners: its size, and how long it holds up the event loop."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.measure import Result, gateway
from benchmarks.peers import DIRECT, HERE, SECRET

RUNNERS, ROUNDS = 1024, 11


def run(folder: Path) -> Iterator[Result]:
    settings = {
        "plugins": {"paths": [HERE / "loop_waits.py"]},
        "orchestrator": {"listen": "127.0.0.1:0", "heartbeat_ttl": "1h"},
    }
    secret = {"CE_GATEWAY_ORCHESTRATOR__BOOTSTRAP_SECRET": SECRET}
    with gateway(folder, settings, secret) as tested:
        root, waits = tested.urls["orchestrator"], []
        for number in range(RUNNERS):
            runner = {"runner_id": f"r{number}", "runner_url": "http://127.0.0.1:1", "app": "idle"}
            peers.post(f"{root}/runners/heartbeat", runner, {"Authorization": SECRET})
        for _ in range(ROUNDS):
            peers.post(f"{root}/longest-wait")
            with DIRECT.open(f"{tested.urls['admin']}/metrics", timeout=30) as answer:
                scrape = answer.read()
            waits.append(peers.post(f"{root}/longest-wait"))
    if scrape.count(b"livepeer_runner_ready{") != RUNNERS:
        raise RuntimeError("the scrape lacks some runners")
    yield Result("a scrape of 1,024 idle runners", len(scrape) / 2**20, "MiB", at_most=2)
    yield Result("the loop's longest wait during one", median(waits) * 1e3, "ms", at_most=20)
    yield Result("the longest during any", max(waits) * 1e3, "ms")
