"""The orchestrator's part of `/status`."""

from ce_gateway.payments import reports
from ce_gateway.payments.tariffs import Served, tariff_of
from ce_gateway.runners.registry import Registry
from ce_gateway.runtime.ids import abridged
from ce_gateway.sessions.index import SessionIndex
from ce_gateway.sessions.session import SessionRecord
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
                "charged": str(charged_so_far(session.record, now)),
            }
            for session in sessions[:MAX_SESSIONS_LISTED]
        ],
        "earnings": await _earnings(store),
    }


async def _earnings(store: Store) -> list[dict[str, str]] | None:
    try:
        return await reports.lifetime(store)
    except StoreUnavailable:
        return None


def charged_so_far(record: SessionRecord, now: int) -> int:
    if record.account is None or record.runs_out_at is None:
        return record.charged
    tariff = tariff_of(record.account.terms)
    return tariff.charge(Served.ALL, now - record.started_at, record.credited).amount
