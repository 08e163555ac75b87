"""What an `authorize_signing` plugin may add to its yes."""

from dataclasses import dataclass
from fractions import Fraction

AUTH_ID = "Signer-Auth-Id"


@dataclass(frozen=True, slots=True)
class Approval:
    """A yes, with who pays and the most that they may pay."""

    #: Who pays, for accounting. It takes precedence over the request's `Signer-Auth-Id`.
    auth_id: str = ""
    #: Wei for each second of live work, or for one piece of fixed work.
    max_price: Fraction | int | None = None

    def __post_init__(self) -> None:
        if not (
            isinstance(self.auth_id, str) and isinstance(self.max_price, Fraction | int | None)
        ):
            raise TypeError("auth_id is a str, and max_price an int or a Fraction")
