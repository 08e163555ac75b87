"""Ids that an app has given out, each kept with the payer that got it and the runner that gave it.

Jobs, MCP's sessions and the Responses API all keep theirs here.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Sequence

import msgspec

from ce_gateway import Flow, Refusal
from ce_gateway.store import Store, Transaction

#: The number is the version of its entries.
SPACE = "given_id_1"
#: How many payers and runners can have one id, as they do a file name that each runner counts up.
MAX_CLAIMS = 1000
#: How many free calls may be given ids each minute: of one caller, and of all unknown ones.
FREE_PER_CALLER, FREE_UNKNOWN = 600, 3000


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    """`owner` is `RAIL:PAYER`. It is empty if nobody was known, and then the id is the secret."""

    owner: str
    runner: str
    #: Unix time.
    until: int
    #: The call that paid for it, and which of that call's equal shares this id is.
    request_id: str = ""
    share: int = 0
    shares: int = 1


class Taken(Refusal):
    def __init__(self) -> None:
        super().__init__(409, "the app gave an id that is another payer's", reason="id_taken")


_decode = msgspec.json.Decoder(list[Claim]).decode


def owner_of(flow: Flow) -> str:
    return "" if flow.payer is None else f"{flow.rail}:{flow.payer}"


def pin(flow: Flow, claim: Claim | None) -> bool:
    """Send the call to the runner that has its id. False if there is none, or it names another."""
    if claim is None or (flow.app is None and flow.runner and flow.runner.id != claim.runner):
        return False
    flow.pinned = claim.runner
    return True


class Ids:
    """A `scope` names one kind of id of one app."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._minute, self._free = 0, Counter[str]()

    def claims(self, scope: str, name: str) -> Awaitable[list[Claim]]:
        """The newest first."""
        return self._store.transact(lambda tx: _live(tx, _key(scope, name)))

    async def find(self, flow: Flow, scope: str, name: str) -> Claim | None:
        """The caller's newest, or else one that is nobody's."""
        claims = await self.claims(scope, name)
        if flow.app is None and flow.runner is not None:
            claims = [each for each in claims if each.runner == flow.runner.id]
        owners = (owner_of(flow), "")
        return next((each for who in owners for each in claims if each.owner == who), None)

    def keep(self, flow: Flow, scope: str, names: Sequence[str], seconds: float) -> Awaitable[None]:
        """New ids, which share the call's charge. Raises `Taken`, since a client may choose one."""
        assert flow.runner is not None
        is_paid = flow.session is not None and flow.session.terms is not None
        if not is_paid:
            self._count_free(flow)
        who = owner_of(flow), flow.runner.id, int(time.time() + seconds), flow.id * is_paid

        def add(tx: Transaction) -> None:
            for share, name in enumerate(names):
                key, new = _key(scope, name), Claim(*who, share, len(names))
                claims = _live(tx, key)
                earlier = next((each for each in claims if each.runner == new.runner), None)
                if earlier is not None and earlier.owner != new.owner:
                    raise Taken
                # An id that comes again keeps its first charge, or one failure could refund many.
                _put_first(tx, key, earlier or new, claims)

        return self._store.transact(add)

    def share(self, scope: str, names: Sequence[str], claim: Claim) -> Awaitable[None]:
        """Ids from a job's answer. Others may have them too, as when an app has cached a file."""

        def add(tx: Transaction) -> None:
            for name in names:
                key = _key(scope, name)
                _put_first(tx, key, claim, _live(tx, key))

        return self._store.transact(add)

    def _count_free(self, flow: Flow) -> None:
        """What costs nothing must not be able to fill the store."""
        now, caller = int(time.time()), flow.payer or flow.client_ip
        if now // 60 != self._minute:
            self._minute, self._free = now // 60, Counter()
        is_unknown = flow.payer is None
        if self._free[caller] >= FREE_PER_CALLER or (is_unknown and self._free[""] >= FREE_UNKNOWN):
            text, wait = "too many free sessions or jobs; try again", str(60 - now % 60)
            raise Refusal(429, text, reason="rate_limited", headers={"Retry-After": wait})
        self._free[caller] += 1
        self._free[""] += is_unknown


def _key(scope: str, name: str) -> str:
    text = f"{scope}\n{name}".encode(errors="surrogatepass")
    return f"{SPACE}/{hashlib.sha256(text).hexdigest()}"


def _live(tx: Transaction, key: str) -> list[Claim]:
    now = time.time()
    return [each for each in _decode(tx.get(key) or b"[]") if each.until > now]


def _put_first(tx: Transaction, key: str, new: Claim, claims: list[Claim]) -> None:
    if next((each for each in claims if each.owner == new.owner), None) != new:
        others = (each for each in claims if (each.owner, each.runner) != (new.owner, new.runner))
        kept = [new, *others][:MAX_CLAIMS]
        tx.put(key, msgspec.json.encode(kept), max(each.until for each in kept))
