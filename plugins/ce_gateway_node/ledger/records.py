"""What the log holds. A record is a format byte, an Ed25519 signature, and the JSON it signs."""

import re
from hashlib import sha256
from itertools import accumulate
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ce_gateway_credits.values import Id, Signature
from ce_gateway_node.identity import Identity, signed_by

FORMAT = b"\x01"
MAX_RECORD = 512 << 10
MAX_PAYLOAD = 64 << 10
MAX_GRANT = 32 << 10
MAX_NESTING = 16
MAX_DIGITS = 600
#: What the first record is signed over, since it is what gives the network its id.
NO_NETWORK = "00" * 32
_DOMAIN = b"ce-gateway-log-v1"

Count = Annotated[int, Meta(ge=0)]
U32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Note = Annotated[str, Meta(max_length=512)]
Token = Annotated[str, Meta(max_length=MAX_GRANT)]
_Argument = Annotated[str, Meta(max_length=128 << 10, pattern=r"^[^\x00]*\Z")]
_Variable = Annotated[str, Meta(max_length=256, pattern=r"^[^\x00=]+\Z")]


class Workload(Struct, kw_only=True):
    image: Annotated[
        str, Meta(max_length=512, pattern=r"^(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9_./:@-]*\Z")
    ]
    cpu_cores: Annotated[int, Meta(ge=1, le=4096)]
    mem_mb: Annotated[int, Meta(ge=1, lt=1 << 32)]
    duration_secs: Annotated[int, Meta(ge=1, lt=1 << 32)]
    cmd: Annotated[list[_Argument], Meta(max_length=1024)] | None = None
    env: Annotated[list[tuple[_Variable, _Argument]], Meta(max_length=1024)] | None = None


class Capability(Struct):
    name: Annotated[str, Meta(max_length=256)]
    version: U32


Capabilities = Annotated[list[Capability], Meta(max_length=256)]


class BurnProof(Struct):
    tx_id: Id
    amount: Count
    block_height: Count
    block_hash: Id


class Body(Struct, tag=True):
    """A record's content. The class name is its kind."""


class Genesis(Body):
    block_ms: Annotated[int, Meta(ge=1, le=86_400_000)]
    burn_bps: Annotated[int, Meta(ge=0, le=10_000)]


class Seal(Body):
    slot: Count


class Transfer(Body):
    to: Id
    amount: Count


class JobBid(Body):
    """A payer's offer for a job.

    The record's id is the job's. With `host`, it is a deployment that no other may claim.
    """

    workload: Workload
    bid: Count
    host: Id | None = None
    grant: Token | None = None


class JobSettle(Body):
    job: Id
    cost: Count
    payer_sig: Signature


class JobExpire(Body):
    job: Id


class Heartbeat(Body):
    job: Id
    ran_ms: Count


class ChannelOpen(Body):
    """A payer's lock of credits for one host.

    The record's id is the channel's, so no id is used twice and no receipt is either.
    """

    host: Id
    capacity: Count
    expiry_height: Count


class ChannelClose(Body):
    channel: Id
    cumulative: Count
    payer_sig: Signature


class ChannelExpire(Body):
    channel: Id


class RevokeCapability(Body):
    nonce: Count


class HostBond(Body):
    amount: Count


class HostUnbond(Body):
    pass


class JobClaim(Body):
    job: Id


class JobStart(Body):
    job: Id
    container: Id


class JobEnd(Body):
    job: Id
    failure: Note | None = None


class JobWithdraw(Body):
    """The payer takes back a deployment that has not started."""

    job: Id


class Kill(Body):
    host: Id
    job: Id
    timeout_ms: Count
    grant: Token | None = None


class KillReply(Body):
    request: Id
    refusal: Note | None = None


class Signal(Body):
    """A CEP-1 signal. `tunnel_url` rides beside it, under the record's signature alone."""

    to: Id | None
    capabilities: Capabilities
    payload: Annotated[bytes, Meta(max_length=MAX_PAYLOAD)]
    proof: BurnProof | None
    nonce: Count
    signature: Signature = ""
    tunnel_url: Note | None = None


AnyBody = (
    Genesis
    | Seal
    | Transfer
    | JobBid
    | JobSettle
    | JobExpire
    | Heartbeat
    | ChannelOpen
    | ChannelClose
    | ChannelExpire
    | RevokeCapability
    | HostBond
    | HostUnbond
    | JobClaim
    | JobStart
    | JobEnd
    | JobWithdraw
    | Kill
    | KillReply
    | Signal
)


class Attempt(Struct):
    """Digests of an Idempotency-Key, and of the request that carried it."""

    key: Id
    request: Id


class Record(Struct, omit_defaults=True):
    """A signer's entry for the log.

    `nonce` rises with each record of a signer, so a copy or a straggler counts for nothing.
    """

    signer: Id
    nonce: Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]
    body: AnyBody
    attempt: Attempt | None = None


class Entry(Struct):
    """A record where the log put it."""

    id: str
    position: int
    time_ms: int
    record: Record


class Invalid(Exception):
    """A record that the rules refuse. Every node refuses it alike."""


class InsufficientFunds(Invalid):
    pass


class NetworkFull(Invalid):
    pass


class Unknown(Invalid):
    pass


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(rb"[][{}]")
_DIGITS = re.compile(rb"[0-9]+")


def record_id(data: bytes) -> str:
    return sha256(data).hexdigest()


def signed(identity: Identity, network: str, record: Record) -> bytes:
    text = _encode(record)
    return FORMAT + identity.sign(_DOMAIN + network.encode() + text) + text


def parsed(data: bytes) -> Record:
    """Read a record without checking its signature."""
    if len(data) > MAX_RECORD:
        raise Invalid(f"a record is at most {MAX_RECORD >> 10} KiB; shorten cmd or env")
    if data[:1] != FORMAT:
        raise Invalid("the record has an unknown format")
    _require_portable(data[65:])
    try:
        return _decode(data[65:])
    except (ValueError, msgspec.MsgspecError) as error:
        raise Invalid(f"malformed record: {error}") from None


def _require_portable(text: bytes) -> None:
    """The decoder's own limits vary with the stack's depth and the interpreter's settings, so one
    node would apply a record that another skips. These are below any that it can have.
    """
    bare = _STRING.sub(b"", text)
    depths = accumulate(1 if each in b"[{" else -1 for each in _BRACKET.findall(bare))
    if max(depths, default=0) > MAX_NESTING:
        raise Invalid(f"a record nests at most {MAX_NESTING} deep")
    if max(map(len, _DIGITS.findall(bare)), default=0) > MAX_DIGITS:
        raise Invalid(f"a number has at most {MAX_DIGITS} digits")


def verified(data: bytes, network: str) -> Record:
    record = parsed(data)
    if not signed_by(record.signer, _DOMAIN + network.encode() + data[65:], data[1:65]):
        raise Invalid("the record is not signed for this network")
    return record
