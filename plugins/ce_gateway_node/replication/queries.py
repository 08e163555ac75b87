"""Questions to the node's database. Each is an index look-up, whatever the length of the chain."""

from sqlite3 import Connection

from msgspec.json import decode
from msgspec.structs import asdict

from ce_gateway_node.ledger.records import BurnProof
from ce_gateway_node.ledger.state import Job, Standing

WINDOW_BLOCKS = 259_200
_PROVING_KINDS = ("Transfer", "UptimeReward", "JobBid", "JobSettle", "Heartbeat", "HostBond")
_ROW = ("tx_id", "height", "kind", "amount", "counterparty", "direction")
_LEGS = """SELECT id, legs.height, kind, amount, counterparty, direction
    FROM legs JOIN transactions USING (position)
    WHERE node = ? AND legs.height BETWEEN ? AND ?
    ORDER BY legs.height DESC, legs.position DESC LIMIT ?"""


def standing(node: str, tip: int, db: Connection) -> dict[str, object]:
    def at(height: int) -> Standing:
        row = db.execute(
            "SELECT value FROM standings WHERE node = ? AND height <= ? "
            "ORDER BY height DESC LIMIT 1",
            (node, height),
        ).fetchone()
        return decode(row[0], type=Standing) if row else Standing()

    now, before = at(tip), at(tip - WINDOW_BLOCKS)
    return {
        "node_id": node,
        **asdict(now),
        "earned": str(now.earned),
        "spent": str(now.spent),
        "window_blocks": WINDOW_BLOCKS,
        "recent_earned": str(now.earned - before.earned),
        "recent_spent": str(now.spent - before.spent),
        "window_partial": tip < WINDOW_BLOCKS,
    }


def page(node: str, highest: int, limit: int, db: Connection) -> list[dict[str, object]]:
    """The cursor is a height, so a page that ended inside a block would lose the rest of it."""
    rows = db.execute(_LEGS, (node, 0, highest, limit)).fetchall()
    if len(rows) == limit:
        lowest = rows[-1][1]
        rows = [row for row in rows if row[1] > lowest]
        rows += db.execute(_LEGS, (node, lowest, lowest, -1))
    return [dict(zip(_ROW, row, strict=True)) for row in rows]


def burn_proof(sender: str, tx_id: str, db: Connection) -> BurnProof | None:
    """None unless the transaction is confirmed, the sender's, and of a kind that moves value."""
    row = db.execute(
        "SELECT kind, amount, height, hash FROM transactions JOIN blocks USING (height) "
        "WHERE id = ? AND origin = ?",
        (tx_id, sender),
    ).fetchone()
    if row is None or row[0] not in _PROVING_KINDS:
        return None
    return BurnProof(tx_id, int(row[1]), row[2], row[3])


def closed_job(job_id: str, db: Connection) -> Job | None:
    row = db.execute("SELECT value FROM closed_jobs WHERE id = ?", (job_id,)).fetchone()
    return decode(row[0], type=Job) if row else None


def own_closed_jobs(limit: int, db: Connection) -> list[Job]:
    query = "SELECT value FROM closed_jobs WHERE own ORDER BY position DESC LIMIT ?"
    return [decode(value, type=Job) for (value,) in db.execute(query, (limit,))]


def last_signals(limit: int, db: Connection) -> list[bytes]:
    query = "SELECT value FROM signals ORDER BY serial DESC LIMIT ?"
    return [value for (value,) in db.execute(query, (limit,))][::-1]
