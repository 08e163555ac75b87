"""The orchestrator's part of `/status`."""

from ce_gateway.payments import ledger
from ce_gateway.runners.registry import Registry
from ce_gateway.runtime.ids import abridged
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.slots import Slots
from ce_gateway.store import Store, StoreUnavailable

MAX_SESSIONS_LISTED = 1000


async def report(
    store: Store, now: int, registry: Registry, slots: Slots, index: SessionIndex
) -> dict[str, object]:
    """Amounts are strings of the rail's smallest unit, rounded down."""
    sessions = list(index.open.values())
    return {
        "runners": [
            {
                "id": runner.id,
                "app": runner.app,
                "mode": runner.mode,
                "static": runner.registration is None,
                "ready": registry.on_offer(runner),
                "sessions": slots.used(runner),
                "capacity": runner.spec.capacity,
            }
            for runner in registry.runners.values()
        ],
        "session_count": len(sessions),
        "sessions": [
            {
                "id": abridged(session.id),
                "runner_id": session.runner.id,
                "streams": len(session.streams),
                "rail": session.rail,
                "payer": session.payer,
                "credited": str(int(session.record.credited)),
                "charged": str(session.record.charge(now, served=True)),
            }
            for session in sessions[:MAX_SESSIONS_LISTED]
        ],
        "earnings": await _earnings(store),
    }


async def _earnings(store: Store) -> list[dict[str, str]] | None:
    try:
        earned = await store.scan("earned")
    except StoreUnavailable:
        return None
    rows = []
    for name, amount in sorted(earned.items()):
        rail, _, app = name.partition("/")
        rows.append({"rail": rail, "app": app, "amount": str(int(ledger.load(amount)))})
    return rows
