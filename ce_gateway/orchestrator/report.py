"""Open work as the operator sees it, and the orchestrator's part of `/status`."""

from collections.abc import Iterator
from itertools import islice

from ce_gateway.apps.activity import Activity
from ce_gateway.apps.app import App
from ce_gateway.apps.runner import Runner
from ce_gateway.calls.call import Call
from ce_gateway.calls.calls import Calls
from ce_gateway.livepeer.calls import SingleShot
from ce_gateway.livepeer.session import Session
from ce_gateway.livepeer.sessions import Sessions
from ce_gateway.money import usd_text
from ce_gateway.payments.accounts import reports
from ce_gateway.payments.sale import Sale
from ce_gateway.payments.stored_sale import StoredSale
from ce_gateway.runtime.ids import abridged
from ce_gateway.runtime.logs import without_secrets
from ce_gateway.store import StoreUnavailable

MAX_SESSIONS_LISTED = 1000


def open_work(sessions: Sessions) -> Iterator[Session | Call]:
    """Every replica's sessions, and this one's calls at the root."""
    yield from sessions.open.values()
    yield from (call for call in sessions.calls.open if not isinstance(call, SingleShot))


def work_row(work: Session | Call, calls: Calls) -> dict[str, object]:
    """Amounts are in the rail's smallest unit. Only work that is timed or stored has `seconds`."""
    now = calls.clock.now()
    seconds = None
    charged = 0
    sale: Sale | StoredSale | None = work.sale if isinstance(work, Call) else work.record.sale
    if (timed := calls.sales.timed.get(work.id)) is not None:
        sale = timed.stored(timed.held, timed.started_at)
        seconds = sale.elapsed(now) // 1000
    elif isinstance(work, Session) and work.stored:
        seconds = (now - work.record.started_at) // 1000
        charged = work.record.charged
    if isinstance(sale, StoredSale) and sale.is_timed:
        charged = sale.owes(now).amount
    return {
        "seconds": seconds,
        "streams": len(work.streams) if isinstance(work, Session) else 1,
        "rail": work.rail,
        "payer": work.payer,
        "credited": str(sale.held if sale else 0),
        "charged": str(charged),
    }


def app_row(app: App) -> dict[str, object]:
    up = [runner for runner in app.candidates.runners if not runner.hindrance]
    app.waits.fold()
    return {
        "name": app.name,
        "runners": len(app.candidates.runners),
        "up": len(up),
        "calls": sum(runner.used for runner in app.candidates.runners),
        "capacity": sum(runner.spec.capacity for runner in up),
        "waiting": app.waiting,
        "waited": app.waits.observed,
        "mean_wait_ms": round(1000 * app.waits.total / (app.waits.observed or 1)),
        "failovers": app.failovers,
    }


def runner_row(runner: Runner, activity: Activity) -> dict[str, object]:
    busy, usd = activity.last_hour(runner)
    return {
        "id": runner.id,
        "app": runner.app,
        "mode": runner.mode,
        "static": not runner.heartbeat_id,
        "ready": not runner.hindrance,
        "state": {"gone": "not ready", "drained": "draining"}.get(runner.state, runner.state),
        "sessions": runner.used,
        "capacity": runner.spec.capacity,
        "busy_percent": round(100 * busy),
        "usd_per_hour": usd_text(usd),
        "reason": without_secrets(runner.reason) or None,
    }


async def report(sessions: Sessions, activity: Activity) -> dict[str, object]:
    calls = sessions.calls
    listed = islice(open_work(sessions), MAX_SESSIONS_LISTED)
    fields: dict[str, object] = {
        "apps": [app_row(app) for app in calls.fleet.apps.by_name.values()],
        "runners": [runner_row(runner, activity) for runner in calls.fleet.runners.values()],
        "session_count": calls.slots.total.used,
        "sessions": [
            {"id": abridged(work.id), "runner_id": work.runner.id, **work_row(work, calls)}
            for work in listed
        ],
        "earnings": None,
    }
    try:
        return fields | {"earnings": await reports.lifetime(calls.backlog.store)}
    except StoreUnavailable:
        return fields
