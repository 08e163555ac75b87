"""The hook that this plugin declares."""

from collections.abc import Mapping, Sequence
from typing import Any

from ce_gateway import hookspec


@hookspec
def list_orchestrators(role: str) -> Sequence[Mapping[str, Any]] | None:
    """Be a source: return `[{"address", "runners"}]`, as an orchestrator's `/discovery` does.

    It is polled like any other source, and an exception is a failed poll.
    """
