"""Every command that goes to Valkey. commit.lua describes what is kept there."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, Literal, NamedTuple, TypeVar

from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, ReadOnlyError, ResponseError, ValkeyError

from ce_gateway import ConfigError
from ce_gateway_valkey import durability
from ce_gateway_valkey.settings import ClusterSettings

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT = 3
#: The gateway converts the entries. The new id stops replicas that still run the old rules.
_UPGRADE = """
local format = redis.call('HGET', KEYS[1], 'format')
if format == '1' or format == '2' then
  redis.call('HSET', KEYS[1], 'format', '3', 'id', ARGV[1])
end
"""
#: In one step, since a page that lost an entry half way would pass for the last.
_PAGE = """
local page = redis.call('ZRANGE', KEYS[1], unpack(ARGV))
for i, name in ipairs(page) do
  page[i] = {name, redis.call('HGET', KEYS[2], name)}
end
return page
"""
_CUT_OFF = re.compile(r"reset|closed|broken pipe|certificate required", re.IGNORECASE)
_DEMOTED = re.compile(r"READONLY|read.only replica|MASTERDOWN|UNBLOCKED|Link with MASTER")
Mode = Literal["try", "insist", "resolve"]
#: A key, its stored value, and when to forget it.
Write = tuple[str, bytes, int | None]


class DataLost(ValkeyError):
    def __init__(self) -> None:
        super().__init__(
            "it has lost the cluster's data, replay guards included; "
            "restore it, or restart every replica to begin again with new secrets"
        )


FAULTS = (ValkeyError, OSError)


class Logged(NamedTuple):
    id: bytes
    after: bytes
    changes: bytes


class Reply(NamedTuple):
    outcome: bytes
    #: What the store holds for each read that was wrong.
    current: dict[str, bytes]
    head: bytes
    log: list[Logged]


def key_text(key: bytes) -> str:
    return key.decode(errors="surrogatepass")


class Server:
    def __init__(self, settings: ClusterSettings) -> None:
        self.address = settings.address
        self.round_trips = 0
        self.prefix = f"{settings.key_prefix}:"
        self._writer = os.urandom(8).hex()
        self._id = b""
        self._settings, self._timeout = settings, settings.timeout
        #: How many of the server's own replicas must have a vital write.
        self.standbys = settings.min_standbys or 0
        #: Counts the commands that have failed. After one, the address may lead to another server.
        self.failures = 0
        self._client: Any = Valkey(
            host=self.address.host,
            port=self.address.port,
            db=settings.database,
            username=settings.username,
            password=settings.password.get_secret_value() if settings.password else None,
            # Its own timeout uses `wait_for`, which in Python 3.11 can lose a cancellation.
            socket_timeout=None,
            socket_connect_timeout=settings.timeout,
            ssl=settings.tls,
            ssl_ca_certs=str(settings.ca_file) if settings.ca_file else None,
            ssl_certfile=str(settings.cert_file) if settings.cert_file else None,
            ssl_keyfile=str(settings.key_file or settings.cert_file)
            if settings.cert_file
            else None,
            ssl_check_hostname=True,
            # Keys may hold a client's text, which need not be UTF-8.
            encoding_errors="surrogatepass",
        )
        self._commit = self.script((files(__package__) / "commit.lua").read_text())
        self._page = self.script(_PAGE)

    def script(self, text: str) -> Callable[[Sequence[object], Sequence[object]], Awaitable[Any]]:
        """A function of the script's keys and arguments."""
        script = self._client.register_script(text)
        return lambda keys, arguments: self._in_time(script(keys, arguments))

    async def open(self, may_upgrade: bool = True) -> None:
        """Check the server, and make or adopt the cluster's data. Raises `ConfigError`."""
        try:
            await self._in_time(self._check_settings())
            async with self._client.pipeline() as both:
                for field, value in (
                    ("format", FORMAT),
                    ("id", os.urandom(8).hex()),
                    ("head", "0-0"),
                ):
                    both.hsetnx(f"{self.prefix}meta", field, value)
                if may_upgrade:
                    both.eval(_UPGRADE, 1, f"{self.prefix}meta", os.urandom(8).hex())
                *_, meta = await self._in_time(both.hgetall(f"{self.prefix}meta").execute())
        except AuthenticationError:
            raise ConfigError(
                f"cluster.password_file: Valkey at {self.address} wants another user or password"
            ) from None
        except FAULTS as error:
            text = f"cluster.url: cannot use Valkey at {self.address}: {error}"
            is_cut_off = _CUT_OFF.search(str(error))
            if is_cut_off and self._settings.tls and not self._settings.cert_file:
                text += "; by default it wants a client certificate: set cluster.cert_file"
            raise ConfigError(text) from None
        if meta[b"format"] in (b"1", b"2"):
            raise ConfigError(
                "cluster: the data in Valkey is from an older release, whose replicas may still "
                "be running; save it with `valkey-cli --rdb`, then let `ce-gateway run` migrate it"
            )
        if meta[b"format"] != b"%d" % FORMAT:
            raise ConfigError(
                f"cluster: the data in Valkey has format {key_text(meta[b'format'])}, and this "
                f"release reads {FORMAT}; upgrade ce-gateway"
            )
        self._id = meta[b"id"]

    async def commit(
        self,
        position: bytes,
        number: int = 0,
        mode: Mode = "try",
        reads: Mapping[str, bytes] | None = None,
        writes: Sequence[Write] = (),
        horizon: int = 0,
    ) -> Reply:
        """Apply `writes` if `reads` still hold. Either way, fetch the log after `position`."""
        reads = reads or {}
        arguments: list[bytes | str | int] = [
            self.prefix,
            self._id,
            position,
            self._writer,
            number,
            mode,
            horizon,
            len(reads),
        ]
        for read in reads.items():
            arguments += read
        for key, value, keep_until in writes:
            arguments += key, value, "" if keep_until is None else keep_until
        self.round_trips += 1
        outcome, current, head, entries = await self._commit((), arguments)
        if outcome == b"lost":
            raise DataLost
        found = {key_text(key): value for key, value in current}
        return Reply(outcome, found, head, [Logged(*entry) for entry in entries])

    async def wait_for_log(self, position: bytes) -> list[Logged]:
        after = {f"{self.prefix}log": position}
        block_ms = max(int(self._timeout * 500), 1)
        streams = await self._in_time(self._client.xread(after, 100, block_ms))
        return [
            Logged(entry, fields[b"after"], fields[b"changes"])
            for _, entries in streams
            for entry, fields in entries
        ]

    async def log_changes_of(self, space: str) -> None:
        await self._in_time(self._client.sadd(f"{self.prefix}watched", space))

    async def scan(self, space: str) -> dict[str, bytes]:
        """In pages, so entries that change meanwhile may be old or new."""
        key = f"{self.prefix}space:{space}"
        cursor = 0
        entries = {}
        while True:
            cursor, page = await self._in_time(self._client.hscan(key, cursor, count=1000))
            entries.update({key_text(name): value for name, value in page.items()})
            if not cursor:
                return entries

    async def page(
        self, space: str, first: str, past: str, limit: int, backwards: bool
    ) -> list[tuple[str, bytes]]:
        keys = f"{self.prefix}order:{space}", f"{self.prefix}space:{space}"
        ends = (f"({past}", f"[{first}", "REV") if backwards else (f"[{first}", f"({past}")
        found = await self._page(keys, (*ends, "BYLEX", "LIMIT", 0, limit))
        return [(key_text(name), value) for name, value in found]

    async def excess(self, space: str, first: str) -> int:
        order = f"{self.prefix}order:{space}"
        count: int = await self._in_time(self._client.zlexcount(order, f"[{first}", "+"))
        return max(count - self._settings.max_entries, 0)

    async def keys(self, pattern: str) -> list[bytes]:
        """Those under the prefix that match."""
        cursor = 0
        found = set[bytes]()
        while True:
            cursor, page = await self._in_time(
                self._client.scan(cursor, self.prefix + pattern, count=1000)
            )
            found.update(page)
            if not cursor:
                return sorted(found)

    async def remove(self, pattern: str) -> None:
        if keys := await self.keys(pattern):
            await self._in_time(self._client.unlink(*keys))

    async def wait_for_standbys(self, number: int = 0) -> None:
        """Until they have all that the server has, which must include our batch of that number."""
        if not self.standbys:
            return
        async with self._client.pipeline(transaction=False) as steps:
            steps.hget(f"{self.prefix}space:_writer", self._writer)
            # WAIT covers only its own connection's writes, and all that came before them.
            steps.hincrby(f"{self.prefix}meta", "waits")
            steps.wait(self.standbys, max(int(self._timeout * 750), 1))
            mark, _, confirmed = await self._in_time(steps.execute())
        if int(mark or 1) < 2 * number + 1:
            raise ValkeyError("a failover has lost the last writes")
        if confirmed < self.standbys:
            raise ValkeyError(
                f"{confirmed} of its replicas have the last writes, and payments wait for "
                f"{self.standbys}; mend or stop the one that lags, or set cluster.min_standbys"
            )

    async def close(self) -> None:
        with suppress(*FAULTS):
            await self._client.aclose()

    async def _in_time(self, command: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._timeout):
                return await command
        except TimeoutError:
            self.failures += 1
            raise TimeoutError(f"no answer in {self._timeout:g}s") from None
        except FAULTS as error:
            self.failures += 1
            if isinstance(error, ReadOnlyError) or _DEMOTED.search(str(error)):
                # After a failover the address leads to the new primary. Open connections do not.
                await self._client.connection_pool.disconnect()
            raise

    async def loss_risk(self) -> str | None:
        """How the server is known to lose writes, if it is."""
        return durability.loss_risk(await self._in_time(self._shown()))

    async def _shown(self) -> dict[str, Any]:
        """Its settings. Hosted servers hide CONFIG, and `-@dangerous` hides INFO too."""
        shown: dict[str, Any] = {}
        with suppress(ResponseError):
            shown |= await self._client.info()
        with suppress(ResponseError):
            shown |= await self._client.config_get("*append*")
        if self._settings.min_standbys is None and shown:
            is_wanted = not self._settings.allow_lost_payments
            self.standbys = int(is_wanted and durability.has_standby(shown))
        return shown

    async def _check_settings(self) -> None:
        shown = await self._shown()
        if shown.get("cluster_enabled"):
            raise ConfigError("cluster.url: Valkey's cluster mode is not supported; turn it off")
        if durability.evicts(shown):
            risk = durability.loss_risk(shown)
            raise ConfigError(f"cluster.url: Valkey at {self.address}: {risk}")
        if "appendfsync" not in shown and not durability.loss_risk(shown):
            log.warning(
                'Valkey at %s hides its settings; make sure that it has "appendonly yes", '
                '"appendfsync always" and "maxmemory-policy noeviction", or allow this user '
                "+info and +config|get",
                self.address,
            )
