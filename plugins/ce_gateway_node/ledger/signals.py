"""CEP-1 signals: their bytes, the ledger's rule for them, and the atlas that they feed."""

from hashlib import sha256

from msgspec.json import encode
from msgspec.structs import asdict, replace

from ce_gateway_credits.bincode import blob, option, sequence, text, uint
from ce_gateway_node.identity import Identity, signed_by
from ce_gateway_node.ledger.ledger import Effect, Ledger
from ce_gateway_node.ledger.records import BurnProof, Entry, Invalid, Signal
from ce_gateway_node.ledger.state import Peer, TrackedRows

MAX_ATLAS = 1024


def signed_bytes(sender: str, signal: Signal) -> bytes:
    def proof(burn: BurnProof) -> bytes:
        sizes = uint(burn.amount, 128) + uint(burn.block_height, 64)
        return bytes.fromhex(burn.tx_id) + sizes + bytes.fromhex(burn.block_hash)

    return b"".join(
        (
            b"\x01" + bytes.fromhex(sender),
            uint(0, 32) + bytes.fromhex(signal.to) if signal.to else uint(1, 32),
            sequence(signal.capabilities, lambda each: text(each.name) + uint(each.version, 32)),
            blob(signal.payload),
            option(signal.proof, proof),
            uint(signal.nonce, 64),
        )
    )


def with_signature(identity: Identity, signal: Signal) -> Signal:
    return replace(signal, signature=identity.sign(signed_bytes(identity.id, signal)).hex())


def signal_id(sender: str, signal: Signal) -> str:
    return sha256(signed_bytes(sender, signal) + blob(bytes.fromhex(signal.signature))).hexdigest()


def rendered(sender: str, signal: Signal) -> bytes:
    proof = signal.proof
    return encode(
        {
            "from": sender,
            "to": signal.to or "broadcast",
            "capabilities": signal.capabilities,
            "payload_hex": signal.payload.hex(),
            "burn_proof": proof and asdict(proof) | {"amount": str(proof.amount)},
            "nonce": signal.nonce,
            "id": signal_id(sender, signal),
        }
    )


def receive(ledger: Ledger, entry: Entry, signal: Signal) -> Effect:
    sender, peers = entry.record.signer, ledger.state.peers
    if not peers.view(sender).next_signal <= signal.nonce < 1 << 64:
        raise Invalid("the signal's nonce is spent")
    if signal.payload and signal.proof is None:
        raise Invalid("burn_tx_id_hex is required with a payload")
    if not signed_by(sender, signed_bytes(sender, signal), bytes.fromhex(signal.signature)):
        raise Invalid("the signal's signature is wrong")

    def effect() -> None:
        peer = peers.edit(sender)
        peer.next_signal = signal.nonce + 1
        said = {each.name: each.version for each in signal.capabilities}
        if "cpu" in said and "mem_mb" in said:
            if not peer.seen_ms:
                _make_room(peers)
            peer.seen_ms = entry.time_ms
            peer.cpu_cores, peer.mem_mb = said["cpu"], said["mem_mb"]
            peer.running_jobs = said.get("jobs", 0)
            peer.tags = [name[4:] for name in said if name.startswith("tag:")]
            peer.tunnel_url = signal.tunnel_url

    return effect


def _make_room(peers: TrackedRows[Peer]) -> None:
    """A full atlas forgets its stalest entry, since a refusal would keep new nodes out for good."""
    listed = [(peer.seen_ms, id_) for id_, peer in peers.items() if peer.seen_ms]
    if len(listed) >= MAX_ATLAS:
        _, stalest = min(listed)
        peers.put(stalest, Peer(peers[stalest].next_signal))
