from tests.customers.conftest import shop  # noqa: F401
from tests.support.valkey import store_sections, valkey  # noqa: F401
