"""The two errors that cross every layer."""

import re
from collections.abc import Mapping

#: The header that has a `Refusal`'s reason, so that no client has to match its text.
REFUSAL = "Gateway-Refusal"


class ConfigError(Exception):
    """Stops start-up. The message is shown alone, so it says what to change."""


class DataDirInUse(ConfigError):
    pass


class Refusal(Exception):
    """Answers a request with an error.

    The client sees `message`. `reason` becomes a metric label, so it must be a constant.
    `fields`, when given, is the whole JSON body.
    """

    def __init__(
        self,
        status: int,
        message: str,
        *,
        reason: str = "",
        headers: Mapping[str, str] | None = None,
        fields: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.reason = reason or f"http_{status}"
        #: The outcome in the entry of a call that it ends.
        self.ending = self.reason
        self.headers = headers
        self.fields = fields

    @property
    def header_value(self) -> str:
        """The reason, as `Gateway-Refusal` can carry it."""
        return re.sub(r"[^!-~]", "_", self.reason)
