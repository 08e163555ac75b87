"""The orchestrator's part of `/status`."""

from ce_gateway.orchestrator.state import State
from ce_gateway.payments import ledger
from ce_gateway.runtime.ids import abridged
from ce_gateway.store import Store, StoreUnavailable

MAX_SESSIONS_LISTED = 1000


async def report(state: State) -> dict[str, object]:
    """Amounts are strings of the rail's smallest unit, rounded down."""
    now, sessions = state.clock.now(), list(state.index.open.values())
    return {
        "runners": [
            {
                "id": runner.id,
                "app": runner.app,
                "mode": runner.mode,
                "static": runner.registration is None,
                "ready": state.registry.on_offer(runner),
                "sessions": state.slots.used(runner),
                "capacity": runner.spec.capacity,
            }
            for runner in state.registry.runners.values()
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
        "earnings": await _earnings(state.store),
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
