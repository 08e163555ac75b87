from tests.support.valkey import store_sections  # noqa: F401
