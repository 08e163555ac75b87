"""Makes a gateway one replica of a cluster."""

import asyncio
import socket

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.settings import Address
from ce_gateway.store import StoreUnavailable
from ce_gateway_valkey.server import Server
from ce_gateway_valkey.settings import ClusterSettings
from ce_gateway_valkey.store import ValkeyStore

#: Between looks at the server's settings, which can change while it runs.
CHECK_SECONDS = 5


async def join(gateway: Gateway, settings: ClusterSettings) -> ValkeyStore:
    server = Server(settings)
    store = ValkeyStore(server)
    try:
        await store.open(may_upgrade=not gateway.is_onlooker)
        await gateway.protect(*settings.address)
        store.replica_url = settings.replica_url or await _own_url(gateway, settings.address)
    except BaseException as error:
        await store.close()
        if isinstance(error, StoreUnavailable):
            raise ConfigError(f"cluster.url: {store.fault}") from None
        raise

    async def guard_payments() -> None:
        if gateway.hooks.accept_payment.implementations and not settings.allow_lost_payments:
            await store.require_durability()

    async def refuse_to_start() -> None:
        await guard_payments()
        if store.fault:
            raise ConfigError(f"cluster.url: {store.fault}")

    # Only then is it known whether any plugin takes payments.
    gateway.before_serving(refuse_to_start)
    gateway.every(CHECK_SECONDS, guard_payments, delay=True)

    counter = gateway.metrics.counter
    transactions = counter("store_transactions_total", "Transactions run on Valkey.").labels()
    round_trips = counter("store_round_trips_total", "Batches sent to Valkey.").labels()
    conflicts = counter("store_conflicts_total", "Batches run again on newer values.").labels()
    reloads = counter("store_reloads_total", "Times that the shared state was reread.").labels()

    def refresh() -> None:
        transactions.value, round_trips.value = store.transactions, server.round_trips
        conflicts.value, reloads.value = store.conflicts, store.reloads

    gateway.metrics.on_scrape(refresh)
    return store


async def _own_url(gateway: Gateway, valkey: Address) -> str | None:
    """A listener on every address is reached at the one that faces Valkey."""
    listener = gateway.config.core.orchestrator
    if (
        listener is None
        or listener.listen.host not in ("0.0.0.0", "::")
        or not listener.listen.port
    ):
        return None
    family = socket.AF_INET6 if listener.listen.host == "::" else socket.AF_INET
    try:
        # Connecting a datagram socket picks a route and sends nothing.
        route, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            asyncio.DatagramProtocol, remote_addr=(valkey.host, valkey.port), family=family
        )
    except OSError:
        raise ConfigError("cluster.replica_url: say where other replicas reach this one") from None
    host = route.get_extra_info("sockname")[0]
    route.close()
    return f"{listener.scheme}://{Address(host, listener.listen.port)}"
