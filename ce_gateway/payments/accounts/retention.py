"""Bounds the journal. Old charges are added up by day, so that no sum or balance changes.

Money in and out is never touched.
"""

from collections import Counter
from functools import partial

from ce_gateway.errors import Refusal
from ce_gateway.payments.accounts import journal
from ce_gateway.payments.accounts.journal import DAY_MS, ENTRIES, Entry, folded, name_at
from ce_gateway.store import Store, Transaction, encode

#: The outcome of an entry that stands for several charges. Its reference says how many.
SUMMED = "summed"
#: The name of the last entry that has been looked at.
SUMMED_UP_TO = "summed/up_to"
#: The name of the entry that has each heading's sum, while more of its day may follow.
_SUMS = "summed_into"
_SUM_SECONDS = 2 * 86400
AT_ONCE = 500


async def sum_old_charges(store: Store) -> None:
    """Those that are too old, or too many for the store."""
    last = (await store.get(SUMMED_UP_TO) or b"").decode()
    if last > name_at(journal.now_ms() + DAY_MS):
        last = ""  # The clock was wrong, and every new entry comes before it.
    while True:
        first = f"{last}\x01"
        now = int(store.horizon())
        too_many = min(await store.excess(ENTRIES, first), AT_ONCE)
        past = "~" if too_many else name_at(max(now - journal.KEEP_ENTRIES, 0) * 1000)
        if not (oldest := await store.page(ENTRIES, first, past, too_many or AT_ONCE)):
            return
        names = [name for name, _ in oldest]
        await store.transact(partial(_sum, names, now + _SUM_SECONDS))
        last = names[-1]


class SteadyReading:
    """Breaks off a report if charges were summed across the edge of two of its pages.

    It would count those twice, or not at all.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._before = self._previous = ""

    async def begin(self) -> None:
        self._before = self._previous = (await self._store.get(SUMMED_UP_TO) or b"").decode()

    async def check(self, edge: str | None) -> None:
        """After each page. `edge` is the entry at which the page before it ended."""
        now = (await self._store.get(SUMMED_UP_TO) or b"").decode()
        day_began = name_at(int(self._before[:14] or 0) // DAY_MS * DAY_MS)
        if edge and now != self._before and day_began <= edge <= now:
            text = "old charges were added up while this was read; ask for it again"
            raise Refusal(409, text, reason="entries_changed")
        self._before, self._previous = self._previous, now


def _sum(names: list[str], keep_until: int, tx: Transaction) -> None:
    """A sum takes the place of the last of its charges, so it follows the money that paid it."""
    for name in names:
        entry = tx.load(f"{ENTRIES}/{name}", journal.decode)
        if entry is None or entry.kind != "charge":
            continue
        tx.delete(f"{journal.OF_REQUEST}/{entry.request_id}\t{name}")
        heading = "\t".join((str(entry.time // DAY_MS), *journal.heading_of(entry)))
        earlier = (tx.get(key := f"{_SUMS}/{heading}") or b"").decode()
        if earlier != name and (so_far := tx.load(f"{ENTRIES}/{earlier}", journal.decode)):
            tx.delete(f"{ENTRIES}/{earlier}")
            tx.delete(f"{journal.OF_PAYER}/{folded(entry.payer)}\t{earlier}")
            tx.put(f"{ENTRIES}/{name}", encode(_added(so_far, entry)))
        tx.put(key, name.encode(), keep_until)
    tx.put(SUMMED_UP_TO, names[-1].encode())


def _added(earlier: Entry, later: Entry) -> Entry:
    count = sum(
        int(each.reference.split()[0]) if each.outcome == SUMMED else 1 for each in (earlier, later)
    )
    return Entry(
        "charge",
        later.time,
        later.rail,
        later.payer,
        earlier.amount + later.amount,
        earlier.usd + later.usd,
        app=later.app,
        runner=later.runner,
        outcome=SUMMED,
        usage=dict(Counter(earlier.usage) + Counter(later.usage)) or None,
        estimated=earlier.estimated or later.estimated,
        reference=f"{count} calls of this day, added up",
        model=later.model,
        key=later.key,
    )
