from tests.support.signer import signer, signer_clock  # noqa: F401
