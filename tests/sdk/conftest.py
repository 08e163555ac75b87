from tests.support.kafka import kafka  # noqa: F401
from tests.support.signer import signer, signer_clock  # noqa: F401
