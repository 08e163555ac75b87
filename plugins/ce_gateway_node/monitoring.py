"""The node's readiness checks and metrics."""

from collections import Counter

from ce_gateway.gateway import Gateway
from ce_gateway.metrics import Series
from ce_gateway_node.hosting.host import Host
from ce_gateway_node.ledger.state import Stage
from ce_gateway_node.node import Node
from ce_gateway_node.replication.sealer import stall


def monitor(gateway: Gateway, node: Node, host: Host) -> None:
    faults = node.follower.faults
    gateway.readiness("node", lambda: next(iter(faults.values()), None))
    gateway.readiness(
        "blocks", lambda: stall(node.state, node.follower.now_ms(), node.settings.max_stall)
    )

    def gauge(name: str, text: str) -> Series:
        return gateway.metrics.gauge(f"node_{name}", text).labels()

    height = gauge("height", "The tip's height.")
    pending = gauge("pending_transactions", "Transactions in the open block.")
    hosting = gauge("hosting", "Whether the node can run containers.")
    jobs = gateway.metrics.gauge("node_jobs", "Open jobs, by this node's part.", ("part", "stage"))

    def refresh() -> None:
        height.value, pending.value = node.state.chain.height, node.state.chain.pending
        hosting.value = int(host.fault is None)
        for part in ("payer", "host"):
            own = Counter(j.stage for j in node.state.jobs.values() if getattr(j, part) == node.id)
            for stage in Stage:
                jobs.labels(part, stage.value).value = own[stage]

    gateway.metrics.on_scrape(refresh)
