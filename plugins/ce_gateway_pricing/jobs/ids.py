"""Ids that an app has given out, each kept with the payer that got it and the runner that gave it.

Jobs, MCP's sessions and the Responses API all keep theirs here.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Sequence

import msgspec
from msgspec.structs import replace

from ce_gateway import Flow, Refusal
from ce_gateway.store import Store, Transaction

#: The number is the version of its entries.
SPACE = "given_id_2"
#: How many runners can have one id, as they do a file name that each runner counts up.
MAX_CLAIMS = 1000
#: How many free calls may be given ids each minute: of one caller, and of all unknown ones.
FREE_PER_CALLER, FREE_UNKNOWN = 600, 3000
#: The ids of an MCP session's requests that have had no reply: how many, and for how long.
AWAITED, MAX_AWAITED, AWAITED_SECONDS = "awaited_id_1", 1000, 3600
#: The owner of an id that one runner has given to two payers. No caller is this.
DISPUTED = "disputed"


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whose an id is, and which runner has it.

    `owner` is `RAIL:PAYER`. It is empty if nobody was known, and then the id is the secret.
    """

    owner: str
    runner: str
    #: Unix time. `began` is when its job was started.
    began: float
    until: int
    #: The call that paid for it, and which of that call's equal shares this id is.
    request_id: str = ""
    share: int = 0
    shares: int = 1


class IdTaken(Refusal):
    """A runner has given one id to two payers."""

    def __init__(self) -> None:
        super().__init__(409, "the app gave an id that is another payer's", reason="id_taken")


_decode = msgspec.json.Decoder(list[Claim]).decode
_decode_awaited = msgspec.json.Decoder(dict[str, int]).decode


def owner_of(flow: Flow) -> str:
    return "" if flow.payer is None else f"{flow.rail}:{flow.payer}"


def pin(flow: Flow, claim: Claim | None) -> bool:
    """Send the call to the runner that has its id. False if there is none, or it names another."""
    if claim is None or (flow.app is None and flow.runner and flow.runner.id != claim.runner):
        return False
    flow.pinned = claim.runner
    return True


class Ids:
    """The claims in the store. A `scope` names one kind of id of one app."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._minute = 0
        self._free = Counter[str]()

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

    def keep(
        self,
        flow: Flow,
        scope: str,
        names: Sequence[str],
        seconds: float,
        shares: Sequence[str] = (),
    ) -> Awaitable[None]:
        """New ids. `shares` are all those that share the call's charge. Raises `IdTaken`."""
        assert flow.runner is not None
        is_paid = flow.session is not None and flow.session.terms is not None
        if not is_paid:
            self._count_free(flow)
        now = time.time()
        places = {name: place for place, name in enumerate(shares)}
        plain = Claim(owner_of(flow), flow.runner.id, now, int(now + seconds))
        paid = replace(plain, request_id=flow.id * is_paid, shares=len(shares))

        def add(tx: Transaction) -> bool:
            is_taken = False
            for name in names:
                new = replace(paid, share=places[name]) if name in places else plain
                claims = _live(tx, key := _key(scope, name))
                if (earlier := _on_runner(claims, new.runner)) is not None:
                    # The runner's record under this id may now be of either call. So it shows
                    # neither payer the other's work, and its failure refunds neither call.
                    owner = new.owner if earlier.owner == new.owner else DISPUTED
                    new = Claim(owner, new.runner, earlier.began, new.until)
                    is_taken |= owner == DISPUTED
                _put_first(tx, key, new, claims)
            return is_taken

        return _refuse_if_taken(self._store.transact(add))

    def share(
        self, scope: str, names: Sequence[str], job: Claim, seconds: float
    ) -> Awaitable[None]:
        """Ids from a job's answer. If a runner uses a file's name again, the later job has it."""
        new = replace(job, until=int(job.began + seconds))

        def add(tx: Transaction) -> None:
            for name in names:
                claims = _live(tx, key := _key(scope, name))
                rival = _on_runner(claims, new.runner)
                if rival is None or rival.began <= new.began:
                    _put_first(tx, key, new, claims)
                elif rival.owner == new.owner:
                    _put_first(tx, key, rival, claims)

        return self._store.transact(add)

    def await_reply(self, scope: str, session: str, name: str) -> Awaitable[bool]:
        """False if the session has a request with this id that has had no reply, or too many."""

        def add(tx: Transaction) -> bool:
            awaited = _awaited(tx, key := _key(scope, session, AWAITED))
            if name in awaited or len(awaited) >= MAX_AWAITED:
                return False
            awaited[name] = int(time.time()) + AWAITED_SECONDS
            tx.put(key, msgspec.json.encode(awaited), awaited[name])
            return True

        return self._store.transact(add)

    def replied(self, scope: str, session: str, name: str) -> Awaitable[None]:
        def remove(tx: Transaction) -> None:
            awaited = _awaited(tx, key := _key(scope, session, AWAITED))
            awaited.pop(name, None)
            if awaited:
                tx.put(key, msgspec.json.encode(awaited), max(awaited.values()))
            else:
                tx.delete(key)

        return self._store.transact(remove)

    def _count_free(self, flow: Flow) -> None:
        """What costs nothing must not be able to fill the store."""
        now = int(time.time())
        caller = flow.payer or flow.client_ip
        if now // 60 != self._minute:
            self._minute, self._free = now // 60, Counter()
        is_unknown = flow.payer is None
        if self._free[caller] >= FREE_PER_CALLER or (is_unknown and self._free[""] >= FREE_UNKNOWN):
            text = "too many free sessions or jobs; try again"
            wait = str(60 - now % 60)
            raise Refusal(429, text, reason="rate_limited", headers={"Retry-After": wait})
        self._free[caller] += 1
        self._free[""] += is_unknown


async def _refuse_if_taken(is_taken: Awaitable[bool]) -> None:
    if await is_taken:
        raise IdTaken


def _key(scope: str, name: str, space: str = SPACE) -> str:
    text = f"{scope}\n{name}".encode(errors="surrogatepass")
    return f"{space}/{hashlib.sha256(text).hexdigest()}"


def _live(tx: Transaction, key: str) -> list[Claim]:
    now = time.time()
    return [each for each in _decode(tx.get(key) or b"[]") if each.until > now]


def _awaited(tx: Transaction, key: str) -> dict[str, int]:
    now = time.time()
    awaited = _decode_awaited(tx.get(key) or b"{}")
    return {name: until for name, until in awaited.items() if until > now}


def _on_runner(claims: list[Claim], runner: str) -> Claim | None:
    return next((each for each in claims if each.runner == runner), None)


def _put_first(tx: Transaction, key: str, new: Claim, claims: list[Claim]) -> None:
    if next((each for each in claims if each.owner == new.owner), None) != new:
        others = (each for each in claims if each.runner != new.runner)
        kept = [new, *others][:MAX_CLAIMS]
        tx.put(key, msgspec.json.encode(kept), max(each.until for each in kept))
