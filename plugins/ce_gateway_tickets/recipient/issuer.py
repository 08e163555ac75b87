"""Makes ticket parameters, and knows them again without having stored them. No I/O."""

import hmac
import os
import time
from hashlib import blake2b

from ce_gateway.payments import Terms
from ce_gateway_tickets.chain.interface import Head
from ce_gateway_tickets.protocol import wire
from ce_gateway_tickets.protocol import wire_pb2 as pb
from ce_gateway_tickets.protocol.keys import keccak
from ce_gateway_tickets.protocol.ticket import Params, win_prob_for
from ce_gateway_tickets.settings import TicketSettings

TOKEN_LIFETIME = 3600


def _mac(key: bytes, message: bytes) -> bytes:
    # Only the issuer checks these, and keyed BLAKE2 costs a fraction of OpenSSL's HMAC.
    return blake2b(message, key=key, digest_size=32).digest()


class Issuer:
    """The holder of the secret from which parameters and auth tokens are made."""

    def __init__(self, settings: TicketSettings, recipient: bytes, secret: bytes) -> None:
        self.recipient = recipient
        self._settings = settings
        self._token_key = _mac(secret, b"token")
        self._rand_key = _mac(secret, b"rand")

    def issue(
        self, terms: Terms, head: Head, now: int, face_value: int, expiration_block: int
    ) -> tuple[pb.TicketParams, pb.AuthToken]:
        settings = self._settings
        expiration = now + TOKEN_LIFETIME
        token = self._token(terms.manifest_id, expiration)

        def params(rand_hash: bytes) -> Params:
            return Params(
                self.recipient,
                face_value,
                win_prob,
                rand_hash,
                seed,
                expiration_block,
                head.round,
                head.round_hash,
            )

        # The seed starts with the time, which orders the guards on these parameters in the store.
        seed = time.time_ns().to_bytes(8) + os.urandom(24)
        win_prob = win_prob_for(face_value, settings.ticket_ev, terms.price, terms.unit)
        return (
            wire.write_params(params(keccak(self._rand(params(b""), token)))),
            pb.AuthToken(token=token, session_id=terms.manifest_id, expiration=expiration),
        )

    def issued(self, token: pb.AuthToken) -> bool:
        return hmac.compare_digest(token.token, self._token(token.session_id, token.expiration))

    def rand(self, params: Params, token: pb.AuthToken) -> bytes | None:
        """The secret behind parameters that were issued with this token, or None."""
        rand = self._rand(params, token.token)
        return rand if keccak(rand) == params.rand_hash else None

    def _token(self, manifest_id: str, expiration: int) -> bytes:
        return _mac(self._token_key, b"%d %b" % (expiration, manifest_id.encode()))

    def _rand(self, params: Params, token: bytes) -> bytes:
        # The token names the manifest, and so the runner, payer and price: tickets cannot move.
        # Fields have fixed widths, or a payer could shift bytes from one into the next.
        message = (
            token,
            params.recipient,
            params.face_value.to_bytes(32),
            params.win_prob.to_bytes(32),
            params.expiration_block.to_bytes(32),
            params.aux_data,
            params.seed.rjust(32, b"\0"),
        )
        return _mac(self._rand_key, b"".join(message))
