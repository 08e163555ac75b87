"""The dev network's facilitator. Signatures are real, every wallet is rich, and nothing moves."""

from ce_gateway_x402.facilitators.interface import Declined, ProofRequest
from ce_gateway_x402.networks import Token


class DevFacilitator:
    """The `Facilitator` that checks only the signature."""

    def __init__(self, token: Token) -> None:
        self._token = token

    async def verify(self, request: ProofRequest) -> None:
        if not request.proof.authorization.is_signed(self._token, request.proof.signature):
            raise Declined("invalid_exact_evm_payload_signature", "bad_signature")

    async def settle(self, request: ProofRequest) -> str:
        return f"0x{request.proof.authorization.digest(self._token).hex()}"
