"""A restore that has not been carried out yet."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from ce_gateway.payments.accounts.journal import Entry
from ce_gateway.store import Store, Transaction, play_money
from ce_gateway.store.files import PAGE, read_only

#: An entry's name, and its value in the replaced store.
Difference = tuple[str, bytes]

_DIFFERENT = """
SELECT CAST(old.key AS BLOB), old.value, old.keep_until
FROM replaced.entries AS old LEFT JOIN entries AS new USING (key)
WHERE old.key >= CAST(? AS TEXT) AND old.key < CAST(? AS TEXT) AND old.value IS NOT new.value
"""


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


class Restore:
    """`store` has the backup, and may be changed. It takes effect once the operator agrees.

    `replaced` is a copy of what can be read of the store that it replaces. That may be empty,
    partial, older than the backup, or another gateway's.
    """

    def __init__(
        self, store: Store, replaced: Store, files: tuple[Path, Path], say: Callable[[str], None]
    ) -> None:
        self.store, self.replaced = store, replaced
        self._files = files
        #: Tells the operator one sentence, before the operator is asked.
        self.say = say
        #: Whether `replaced` is whole, and is the store that the backup was made of.
        self.knows_what_followed = False
        #: Each says whether `store` has had the movement of an entry that only `replaced` has.
        self.repeated: list[Callable[[Transaction, Entry], bool]] = []

    async def has_same_money(self) -> bool:
        """False if money taken from `replaced` could mix play money with real."""
        ours = await self.store.get(play_money.KIND)
        return await self.replaced.get(play_money.KIND) == (ours or b"real")

    def differences(self, space: str) -> Iterator[list[Difference]]:
        """In pages, the entries of `replaced` that `store` lacks or has with another value."""
        start = len(space.encode()) + 1
        for rows in self._different(f"{space}/".encode(), f"{space}0".encode(), ""):
            yield [(key[start:].decode(errors="surrogatepass"), value) for key, value, _ in rows]

    def with_value(self, value: bytes) -> Iterator[list[tuple[str, int | None]]]:
        """Likewise in any space, those that have this value: each one's key and `keep_until`."""
        for rows in self._different(b"", b"\xff", f"AND old.value = x'{value.hex()}'"):
            yield [(key.decode(errors="surrogatepass"), until) for key, _, until in rows]

    def _different(
        self, first: bytes, past: bytes, condition: str
    ) -> Iterator[list[tuple[bytes, bytes, int | None]]]:
        statement = f"{_DIFFERENT} {condition} ORDER BY old.key LIMIT {PAGE}"
        with closing(read_only(self._files[0])) as db:
            db.execute("ATTACH ? AS replaced", [f"{self._files[1].absolute().as_uri()}?mode=ro"])
            while rows := db.execute(statement, (first, past)).fetchall():
                yield rows
                first = rows[-1][0] + b"\0"
