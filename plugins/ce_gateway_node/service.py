"""Puts a node together in a gateway."""

import logging
import sqlite3
from functools import partial
from pathlib import Path

from yarl import URL

from ce_gateway import ConfigError
from ce_gateway.forwarding import Purpose
from ce_gateway.gateway import Gateway
from ce_gateway.routing import Router
from ce_gateway_node.api.access import Access
from ce_gateway_node.api.jobs import JobsApi
from ce_gateway_node.api.money import MoneyApi
from ce_gateway_node.api.signals import SignalsApi
from ce_gateway_node.api.streams import Streams
from ce_gateway_node.hosting import tunnel
from ce_gateway_node.hosting.host import CHECK_SECONDS, Host
from ce_gateway_node.hosting.mesh import Mesh
from ce_gateway_node.identity import api_token, ensure_identity
from ce_gateway_node.ledger.records import Genesis, InsufficientFunds, Invalid, NetworkFull, Unknown
from ce_gateway_node.ledger.rules import BlockFull
from ce_gateway_node.machine import Machine
from ce_gateway_node.monitoring import monitor
from ce_gateway_node.node import Node, read_roots
from ce_gateway_node.replication.database import FILE, NodeDatabase
from ce_gateway_node.replication.file_log import FileLog
from ce_gateway_node.replication.follower import Follower
from ce_gateway_node.replication.sealer import seal_forever
from ce_gateway_node.replication.shared_log import LogUnavailable, SharedLog
from ce_gateway_node.settings import NodeSettings

log = logging.getLogger(__name__)

SAVE_SECONDS = 0.25
_STATUSES: dict[type[Exception], int] = {
    Invalid: 400,
    InsufficientFunds: 402,
    Unknown: 404,
    BlockFull: 503,
    NetworkFull: 503,
    LogUnavailable: 503,
    sqlite3.Error: 503,
}


async def start(gateway: Gateway, settings: NodeSettings) -> None:
    data_dir = gateway.data_dir
    try:
        read_roots(settings, data_dir)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    identity = ensure_identity(data_dir)
    machine = Machine.measure(settings, data_dir)
    router = gateway.router("node", errors=_STATUSES)
    gateway.listen(
        "node", settings, Access(router, api_token(data_dir, identity), settings), router
    )

    database = await NodeDatabase.open(
        data_dir, identity.id, settings.keep_idempotency_keys, settings.keep_closed_jobs
    )
    gateway.on_close(database.close)
    if database.owner != identity.id:
        raise ConfigError(
            f"{data_dir / FILE} was kept for another key; delete it, and the node will rebuild it"
        )
    if settings.host_jobs and (engine := URL(settings.engine)).host:
        await gateway.protect(engine.host, engine.port or 2375)
    shared = await _open_log(gateway, settings, data_dir)
    gateway.on_close(shared.close)
    follower = Follower(shared, database, identity, settings.log_timeout, gateway.metrics)
    gateway.on_close(follower.close)
    try:
        await follower.join(Genesis(round(settings.block_interval * 1000), settings.burn_bps))
        node = Node(settings, data_dir, follower, machine)
        _require_same_rules(node)
        host = _serve(gateway, node, router)
        await host.check_engine()
        # Reading this back also settles every record that an earlier process left on its way.
        await node.signal(machine.capabilities(len(node.hosted())))
    except (LogUnavailable, Invalid) as error:
        raise ConfigError(f"node.log: cannot join the network: {error}") from None
    gateway.every(SAVE_SECONDS, follower.save)
    monitor(gateway, node, host)
    chain = node.state.chain
    log.info("node %s is at height %d of network %s", node.id, chain.height, chain.network[:16])


async def _open_log(gateway: Gateway, settings: NodeSettings, data_dir: Path) -> SharedLog:
    if kafka := settings.kafka():
        from ce_gateway_node.replication.kafka_log import KafkaLog

        await gateway.protect(*kafka[0].address)
        return await KafkaLog.open(*kafka)
    return await FileLog.open(Path(settings.log or data_dir / "network.sqlite"))


def _require_same_rules(node: Node) -> None:
    settings, chain = node.settings, node.state.chain
    block_ms = round(settings.block_interval * 1000)
    for name, wanted, actual in (
        ("block_interval", f"{block_ms}ms", f"{chain.block_ms}ms"),
        ("burn_bps", settings.burn_bps, chain.burn_bps),
    ):
        if wanted != actual and name in settings.model_fields_set:
            raise ConfigError(
                f"node.{name}: this network was founded with {actual}, which cannot change; "
                "remove the setting, or name a new log"
            )


def _serve(gateway: Gateway, node: Node, router: Router) -> Host:
    settings = node.settings
    streams = Streams(node.database, settings.keep_alive_interval, gateway.metrics)
    node.follower.observers.append(streams.observe)
    host = Host(node)
    mesh = Mesh(node, host)
    purpose = Purpose("tunnel", "node.tunnel_grants", settings.tunnel_grants)
    tunnels = tunnel.Tunnels(node, gateway.client(purpose))
    for part in (host, mesh, tunnels):
        gateway.on_close(part.close)
    if settings.tunnel:
        entrance = gateway.router("node.tunnel", limit=tunnel.MAX_CONNECTIONS)
        entrance.add("GET", tunnel.PATH, tunnels.answer_tunnel)
        url = gateway.listen("node.tunnel", settings.tunnel, entrance)
        node.tunnel_url = settings.tunnel.url or url

    # First, or /transactions/stream would be taken for a node's transactions.
    SignalsApi(node, streams, router)
    MoneyApi(node, router)
    JobsApi(node, host, mesh, tunnels, router)

    gateway.spawn(partial(seal_forever, node.follower))
    gateway.spawn(host.work)
    gateway.every(CHECK_SECONDS, host.check_engine, delay=True)
    gateway.every(settings.announce_interval, node.announce, delay=True)
    gateway.every(1, mesh.withdraw_unanswered)
    return host
