"""The payers and address ranges that the operator has blocked, on every replica."""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from ipaddress import ip_network

from ce_gateway.addresses.destination import parse_ip
from ce_gateway.errors import Refusal
from ce_gateway.store import Store, Transaction

SPACE, COUNT = "blocked", "count/blocked"
KINDS = ("address", "payer")
MAX_BLOCKS = 10_000


def refusal() -> Refusal:
    return Refusal(403, "the operator has blocked this client", reason="blocked")


def is_blocked(tx: Transaction, payer: str) -> bool:
    """From the store, so that it is also known with no gateway running."""
    return bool(int(tx.get(COUNT) or 0)) and tx.get(f"{SPACE}/payer {payer.lower()}") is not None


async def blocked_payers(store: Store) -> set[str]:
    """In lowercase."""
    names = await store.scan(SPACE)
    return {name.removeprefix("payer ") for name in names if name.startswith("payer ")}


class Blocks:
    def __init__(self) -> None:
        #: When each was blocked, by its kind and its value.
        self.all: dict[tuple[str, str], str] = {}
        #: How many ranges there are of each IP version and prefix length.
        self.lengths = Counter[tuple[int, int]]()
        self._ranges: set[tuple[int, int, int]] = set()
        #: How many have been added, those lifted since included.
        self.added = 0
        self.on_block: Callable[[], object] = lambda: None

    async def follow(self, store: Store) -> None:
        self._store = store
        await store.watch(SPACE, self._changed)

    def has_payer(self, payer: str | None) -> bool:
        return payer is not None and ("payer", payer.lower()) in self.all

    def has_address(self, address: str) -> bool:
        if not self.lengths:
            return False
        try:
            ip = parse_ip(address)
        except ValueError:
            return False
        return any(
            (version, length, int(ip) >> ip.max_prefixlen - length) in self._ranges
            for version, length in self.lengths
            if version == ip.version
        )

    def require_payer(self, payer: str) -> None:
        if self.all and self.has_payer(payer):
            raise refusal()

    async def change(self, kind: str, value: str, blocked: bool) -> str:
        """Returns the value as it is kept. Raises ValueError."""
        value = value.strip().lower()
        if kind == "address":
            value = str(ip_network(value if "/" in value else parse_ip(value), strict=False))
        elif not (value.isprintable() and 0 < len(value) <= 256):
            raise ValueError("a payer is 1 to 256 printable characters")
        key = f"{SPACE}/{kind} {value}"
        now = datetime.now(UTC).strftime("%FT%TZ")

        def write(tx: Transaction) -> None:
            tx.mark_tentative(key)
            if (tx.get(key) is not None) == blocked:
                if not blocked:
                    raise Refusal(404, f"{value} is not blocked", reason="not_blocked")
                return
            if (count := int(tx.get(COUNT) or 0) + (1 if blocked else -1)) > MAX_BLOCKS:
                raise ValueError(f"there are {MAX_BLOCKS} blocks already")
            tx.put(COUNT, b"%d" % count)
            if blocked:
                tx.put(key, now.encode())
            else:
                tx.delete(key)

        await self._store.transact(write)
        return value

    def _changed(self, name: str, since: bytes | None) -> None:
        kind, _, value = name.partition(" ")
        step = (since is not None) - (self.all.pop((kind, value), None) is not None)
        if since is not None:
            self.all[kind, value] = since.decode()
        if step and kind == "address":
            net = ip_network(value)
            shape = net.version, net.prefixlen
            self._ranges ^= {(*shape, int(net[0]) >> net.max_prefixlen - net.prefixlen)}
            self.lengths += Counter({shape: step})
        if step > 0:
            self.added += 1
            self.on_block()
