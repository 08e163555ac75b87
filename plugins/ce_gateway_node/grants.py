"""Grants: chains of signed links, each passing on part of what the one before it allows."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from hashlib import sha256

from ce_gateway_credits.bincode import Reader, blob, option, sequence, text, uint
from ce_gateway_credits.values import parse_hex
from ce_gateway_node.identity import Identity, signed_by
from ce_gateway_node.ledger.records import MAX_GRANT

MAX_LINKS = 16
ANY, NODE, TAG, ALL_TAGS = range(4)


class Denied(Exception):
    """A grant does not allow what is asked. The text says why."""


@dataclass(frozen=True)
class Resource:
    """Where a link holds. `names` are the one node id, or the tags that a host must all have."""

    kind: int = ANY
    names: tuple[str, ...] = ()

    def matches(self, node: str, tags: Sequence[str]) -> bool:
        return self.names == (node,) if self.kind == NODE else set(self.names) <= set(tags)

    def within(self, parent: "Resource") -> bool:
        if parent.kind in (ANY, NODE):
            return parent.kind == ANY or self == parent
        return self.kind in (TAG, ALL_TAGS) and set(parent.names) <= set(self.names)

    def encoded(self) -> bytes:
        if self.kind == NODE:
            names = bytes.fromhex(self.names[0])
        elif self.kind == ALL_TAGS:
            names = sequence(self.names, text)
        else:
            names = b"".join(map(text, self.names))
        return uint(self.kind, 32) + names


@dataclass(frozen=True)
class Link:
    """One step of a grant, from its issuer to its audience.

    Fields are in their signed order. Times are Unix seconds, and 0 or None is no bound.
    """

    issuer: str
    audience: str
    abilities: tuple[str, ...]
    resource: Resource = Resource()
    not_before: int = 0
    not_after: int = 0
    max_cpu: int | None = None
    max_mem_mb: int | None = None
    max_credits: int | None = None
    ports: Sequence[int] | None = None
    path_prefix: str | None = None
    nonce: int = 0
    parent: bytes | None = None

    def encoded(self) -> bytes:
        return b"".join(
            (
                bytes.fromhex(self.issuer + self.audience),
                sequence(self.abilities, text),
                self.resource.encoded(),
                uint(self.not_before, 64) + uint(self.not_after, 64),
                option(self.max_cpu, _bits(32)) + option(self.max_mem_mb, _bits(32)),
                option(self.max_credits, _bits(64)),
                option(self.ports, lambda ports: sequence(ports, _bits(16))),
                option(self.path_prefix, text),
                uint(self.nonce, 64),
                option(self.parent, bytes),
            )
        )

    @property
    def message(self) -> bytes:
        return text("ce-cap-v1") + self.encoded()

    @property
    def id(self) -> bytes:
        return sha256(self.message).digest()

    def widens(self, parent: "Link") -> str | None:
        """The first thing that this link allows and `parent` does not."""
        narrower = {
            "abilities": set(self.abilities) <= set(parent.abilities),
            "resource": self.resource.within(parent.resource),
            "not_before": self.not_before >= parent.not_before,
            "not_after": _under(self.not_after or None, parent.not_after or None),
            "max_cpu": _under(self.max_cpu, parent.max_cpu),
            "max_mem_mb": _under(self.max_mem_mb, parent.max_mem_mb),
            "max_credits": _under(self.max_credits, parent.max_credits),
            "ports": parent.ports is None
            or (self.ports is not None and set(self.ports) <= set(parent.ports)),
            "path_prefix": _beneath(self.path_prefix, parent.path_prefix),
        }
        return next((name for name, holds in narrower.items() if not holds), None)


SignedLinks = list[tuple[Link, bytes]]


@dataclass(frozen=True)
class Use:
    """What a caller asks of a host."""

    caller: str
    ability: str
    cpu_cores: int = 0
    mem_mb: int = 0
    bid: int = 0
    port: int | None = None


@dataclass(frozen=True)
class TargetHost:
    """The host that judges a use."""

    node: str
    tags: Sequence[str]
    roots: Container[str]
    revoked: Container[str]
    now: int


def issue(identity: Identity, link: Link, parents: Sequence[tuple[Link, bytes]] = ()) -> str:
    chain = [*parents, (link, identity.sign(link.message))]
    return sequence(chain, lambda each: each[0].encoded() + blob(each[1])).hex()


def parse(token: str) -> SignedLinks:
    """Raises ValueError."""
    if len(token) > MAX_GRANT:
        raise ValueError(f"must be at most {MAX_GRANT} hex digits")
    reader = Reader(parse_hex(token.strip()))
    chain = reader.sequence(lambda: (_read_link(reader), reader.signature()))
    reader.finish()
    if not 1 <= len(chain) <= MAX_LINKS:
        raise ValueError(f"must have 1 to {MAX_LINKS} links")
    return chain


def authorize(token: str, use: Use, target: TargetHost) -> None:
    """Raises `Denied`, which says why."""
    try:
        chain = parse(token)
    except ValueError as error:
        raise Denied(f"the grant is malformed: {error}") from None
    previous: Link | None = None
    for link, signature in chain:
        if not signed_by(link.issuer, link.message, signature):
            raise Denied("a link of the grant is not signed by its issuer")
        _require_follows(link, previous, target)
        _require_in_force(link, target)
        previous = link
    _require_covered(chain[-1][0], use)


def _require_follows(link: Link, previous: Link | None, target: TargetHost) -> None:
    if previous is None:
        if link.parent or not (link.issuer == target.node or link.issuer in target.roots):
            raise Denied("the grant does not start at the host or at one of its roots")
    elif link.issuer != previous.audience or link.parent != previous.id:
        raise Denied("a link of the grant does not follow from the one before it")
    elif widened := link.widens(previous):
        raise Denied(f"a link of the grant widens {widened}")


def _require_in_force(link: Link, target: TargetHost) -> None:
    if target.now < link.not_before or 0 < link.not_after < target.now:
        raise Denied("the grant has expired, or is not valid yet")
    if f"{link.issuer}:{link.nonce}" in target.revoked:
        raise Denied("the grant is revoked")
    if not link.resource.matches(target.node, target.tags):
        raise Denied("the grant is for other hosts")


def _require_covered(link: Link, use: Use) -> None:
    if link.audience != use.caller:
        raise Denied("the grant was given to another node")
    if use.ability not in link.abilities:
        raise Denied(f"the grant does not allow {use.ability}")
    for name, asked, most in (
        ("cpu_cores", use.cpu_cores, link.max_cpu),
        ("mem_mb", use.mem_mb, link.max_mem_mb),
        ("bid", use.bid, link.max_credits),
    ):
        if not _under(asked, most):
            raise Denied(f"the grant allows {name} up to {most}")
    # Loopback ports trust whoever reaches them, so a grant that names none allows none.
    if use.port is not None and use.port not in (link.ports or ()):
        raise Denied(f"the grant does not allow port {use.port}")


def _read_link(r: Reader) -> Link:
    return Link(
        issuer=r.raw(32).hex(),
        audience=r.raw(32).hex(),
        abilities=tuple(r.sequence(r.text)),
        resource=_read_resource(r),
        not_before=r.uint(64),
        not_after=r.uint(64),
        max_cpu=r.option(lambda: r.uint(32)),
        max_mem_mb=r.option(lambda: r.uint(32)),
        max_credits=r.option(lambda: r.uint(64)),
        ports=r.option(lambda: r.sequence(lambda: r.uint(16))),
        path_prefix=r.option(r.text),
        nonce=r.uint(64),
        parent=r.option(lambda: r.raw(32)),
    )


def _read_resource(reader: Reader) -> Resource:
    kind = reader.uint(32)
    if kind == ANY:
        return Resource()
    if kind == NODE:
        return Resource(kind, (reader.raw(32).hex(),))
    if kind == TAG:
        return Resource(kind, (reader.text(),))
    if kind == ALL_TAGS:
        return Resource(kind, tuple(reader.sequence(reader.text)))
    raise ValueError(f"there is no resource of kind {kind}")


def _bits(bits: int) -> Callable[[int], bytes]:
    return lambda value: uint(value, bits)


def _under(value: int | None, ceiling: int | None) -> bool:
    return ceiling is None or (value is not None and value <= ceiling)


def _beneath(path: str | None, prefix: str | None) -> bool:
    if path is None or prefix is None:
        return prefix is None
    return f"{path}/".startswith(prefix.rstrip("/") + "/") and ".." not in path.split("/")
