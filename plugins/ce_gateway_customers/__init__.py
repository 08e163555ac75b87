from ce_gateway import hookimpl
from ce_gateway.settings import Section


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {}
