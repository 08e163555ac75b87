"""What outlasts the process: the run's total, balance tokens, and proofs not yet taken."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import msgspec

from ce_gateway import ConfigError
from ce_gateway.gateway import Gateway
from ce_gateway.store import Transaction
from ce_gateway_payer.spending.budget import Budget
from ce_gateway_payer.wallet import Proof

log = logging.getLogger(__name__)

VERSION = 1
#: Runs at once on one rail. Each needs a folder to itself.
MAX_FOLDERS = 64
#: No seller takes a token or a proof that is this old.
KEEP_SECONDS = 24 * 3600
_FORMAT, _RUNS, _TOKENS, _PROOFS = "pay/format", "pay_run", "pay_token", "pay_proof"


class SavedProof(msgspec.Struct, frozen=True):
    """A proof, with the account that it is for and the terms that it was signed on."""

    id: str
    account: str
    terms: str
    proof: Proof


def state_folders(root: Path | None, rail: str, target: str) -> Iterator[Path]:
    """In the order to try them: first those where this target was bought before."""
    if root is None:
        home = os.environ.get("XDG_STATE_HOME", "")
        root = (Path(home) if os.path.isabs(home) else Path.home() / ".local/state") / "ce-gateway"
    folders = [root.absolute() / f"pay-{rail}-{number + 1}" for number in range(MAX_FOLDERS)]
    yield from sorted(folders, key=lambda folder: -_last_used(folder / _marker(target)))


class SavedState:
    """One run's part of the state folder."""

    def __init__(self, gateway: Gateway, budget: Budget, target: str) -> None:
        self._gateway = gateway
        self._store = gateway.store
        self._budget = budget
        self._target = target
        self._run = f"{_RUNS}/{_marker(target)}"
        self._done: list[str] = []
        self._has_served = False

    async def open(self) -> tuple[dict[str, str], list[SavedProof]]:
        """Resume a run that crashed. Returns the tokens by account, and the unspent proofs."""
        store, folder = self._store, self._gateway.data_dir
        if int(await store.get(_FORMAT) or 0) > VERSION:
            raise ConfigError(f"a newer release wrote {folder}; upgrade, or give --state-dir")
        await store.transact(lambda tx: tx.put(_FORMAT, b"%d" % VERSION))
        (folder / _marker(self._target)).touch()
        if spent := await store.get(self._run):
            self._budget.spent = Fraction(spent.decode())
            log.warning("resuming a run that did not stop cleanly: it has %s", self._budget)
        self._gateway.every(5, self._flush)
        self._gateway.on_close(self._close)
        tokens = {name: token.decode() for name, token in (await store.scan(_TOKENS)).items()}
        proofs = sorted((await store.scan(_PROOFS)).items())
        return tokens, [_decode(stored) for _, stored in proofs]

    async def signed(self, account: str, terms: str, proof: Proof) -> SavedProof:
        """Await it before the proof goes anywhere."""
        signed = SavedProof(f"{time.time_ns():x}{os.urandom(4).hex()}", account, terms, proof)
        await self._write(f"{_PROOFS}/{signed.id}", _encode(signed) if proof.reusable else None)
        return signed

    def forget(self, signed: SavedProof) -> None:
        """In no hurry: after a crash the proof is only sent again, and refused."""
        self._done.append(f"{_PROOFS}/{signed.id}")

    async def save_total(self) -> None:
        await self._write()

    async def keep_token(self, account: str, token: str) -> None:
        await self._write(f"{_TOKENS}/{account}", token.encode() or None)

    async def _write(self, key: str = "", value: bytes | None = None, ends: bool = False) -> None:
        done = self._done
        self._done = []

        def write(tx: Transaction) -> None:
            for each in done:
                tx.delete(each)
            if value is not None:
                tx.put(key, value, int(time.time()) + KEEP_SECONDS)
            elif key:
                tx.delete(key)
            if ends:
                tx.delete(self._run)
            else:
                tx.put(self._run, str(self._budget.spent).encode())

        await self._store.transact(write)

    async def _flush(self) -> None:
        self._has_served = True
        if self._done:
            await self._write()

    async def _close(self) -> None:
        # A start that failed must not end the run that it was to resume.
        if self._has_served:
            await self._write(ends=True)


_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder(SavedProof, dec_hook=lambda kind, text: Fraction(text)).decode


def _marker(target: str) -> str:
    return f"run-{hashlib.sha256(target.encode(errors='replace')).hexdigest()[:16]}"


def _last_used(marker: Path) -> float:
    try:
        return marker.stat().st_mtime
    except OSError:
        return 0
