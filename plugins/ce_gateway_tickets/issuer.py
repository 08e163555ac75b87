"""Makes ticket parameters, and knows them again without having stored them. No I/O."""

import hmac
import os

from ce_gateway.payments import Terms
from ce_gateway_tickets import wire
from ce_gateway_tickets import wire_pb2 as pb
from ce_gateway_tickets.chain import Head
from ce_gateway_tickets.keys import keccak
from ce_gateway_tickets.settings import TicketSettings
from ce_gateway_tickets.ticket import Params, win_prob_for

TOKEN_LIFETIME = 3600


class Issuer:
    def __init__(self, settings: TicketSettings, recipient: bytes, secret: bytes) -> None:
        self.recipient = recipient
        self._settings = settings
        self._token_key = hmac.digest(secret, b"token", "sha256")
        self._rand_key = hmac.digest(secret, b"rand", "sha256")

    def issue(self, terms: Terms, head: Head, now: int) -> tuple[pb.TicketParams, pb.AuthToken]:
        settings, expiration = self._settings, now + TOKEN_LIFETIME
        token = self._token(terms.manifest_id, expiration)

        def params(rand_hash: bytes) -> Params:
            return Params(
                self.recipient,
                settings.face_value,
                win_prob,
                rand_hash,
                seed,
                head.block + settings.params_lifetime_blocks,
                head.round,
                head.round_hash,
            )

        seed = os.urandom(32)
        win_prob = win_prob_for(settings.face_value, settings.ticket_ev, terms.price, terms.unit)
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
        return hmac.digest(self._token_key, b"%d %b" % (expiration, manifest_id.encode()), "sha256")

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
        return hmac.digest(self._rand_key, b"".join(message), "sha256")
