"""Warnings about a fault that every request, or every round of settling, meets again."""

import logging
from time import monotonic


class SpacedWarnings:
    """Logs at most one warning in `seconds`."""

    def __init__(self, log: logging.Logger, seconds: float) -> None:
        self._log, self._seconds = log, seconds
        self._quiet_until = 0.0

    def warn(self, text: str) -> None:
        if monotonic() > self._quiet_until:
            self._quiet_until = monotonic() + self._seconds
            self._log.warning("%s", text)
