from tests.payments.conftest import paid, rail, ways_to_fail  # noqa: F401
from tests.support.valkey import store_sections  # noqa: F401
