"""An app's address, and when nothing has answered there. Times are service time."""

from dataclasses import dataclass

from ce_gateway.addresses.target import Target


@dataclass(slots=True, eq=False)
class Endpoint:
    """A call that fails only raises a doubt, since one buyer can cause that. A probe settles it."""

    target: Target
    #: Its last sign of life: a heartbeat, or a check that passed.
    seen_at: int
    #: How the last call failed, and when the first did, until one is answered.
    failure: str = ""
    failed_at: int = 0
    _down_since: int | None = None
    _last_outage: tuple[int, int] = 0, 0
    _is_withdrawn: bool = False

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.failure) or (self._down_since is not None and not self._is_withdrawn)

    def outage(self, now: int) -> tuple[int, int]:
        """The start and end of the one that is going on, or else of the last."""
        return self._last_outage if self._down_since is None else (self._down_since, now)

    def failed(self, outcome: str, now: int) -> None:
        self.failed_at = self.failed_at if self.failure else now
        self.failure = outcome

    def answered(self, now: int) -> None:
        self.failure, self.seen_at = "", now
        if self._down_since is not None and not self._is_withdrawn:
            self._last_outage = (self._down_since, now)
            self._down_since = None

    def down(self, since: int) -> None:
        self._down_since = since if self._down_since is None else min(self._down_since, since)

    def withdraw(self, is_withdrawn: bool, now: int) -> None:
        """Its runner says that it cannot serve, or that it can again."""
        was_withdrawn = self._is_withdrawn
        self._is_withdrawn = is_withdrawn
        if is_withdrawn:
            self.down(now)
        elif was_withdrawn and not self.failure:
            self.answered(now)
