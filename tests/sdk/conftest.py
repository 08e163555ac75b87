from tests.support.kafka import kafka  # noqa: F401
from tests.support.signer import signer  # noqa: F401
