"""The places that notices go to, through Apprise."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from apprise import Apprise, NotifyFormat

from ce_gateway import ConfigError
from ce_gateway_notify.notices import Notice
from ce_gateway_notify.settings import NotifySettings

log = logging.getLogger(__name__)
# Apprise's own lines quote tokens from its URLs.
logging.getLogger("apprise").propagate = False

SEND_SECONDS, TRIES, MOST_WAITING = 20, 8, 20


def channels_of(settings: NotifySettings) -> list["Channel"]:
    """Nothing is dialled. Raises `ConfigError`."""
    numbered = enumerate(settings.url_list, 1)
    return [Channel(number, url, settings.spacing / 4) for number, url in numbered]


class Channel:
    """One URL, with its own queue and thread, so that a dead service delays nothing else."""

    def __init__(self, number: int, url: str, first_pause: float) -> None:
        if (service := Apprise.instantiate(url)) is None:
            raise ConfigError(
                f"notify.urls_file: Apprise cannot use URL {number}; compare it with its "
                "service's form in Apprise's manual, and put no quotes around it"
            )
        self.name = f"URL {number} ({service.service_name})"
        self._apprise = Apprise(service)
        self._first_pause = first_pause
        self._waiting = asyncio.Queue[Notice](MOST_WAITING)
        self._is_sending = False

    @property
    def is_idle(self) -> bool:
        """Whether all that was posted has been sent, or given up."""
        return not self._is_sending and self._waiting.empty()

    def send(self, notice: Notice) -> str | None:
        """One try, which blocks. Returns what went wrong."""
        result = self._apprise.notify(
            notice.body, notice.title, notice.kind, NotifyFormat.TEXT, timeout=SEND_SECONDS
        )
        return None if result else "it could not be reached, or refused the notice"

    def post(self, notice: Notice) -> None:
        if self._waiting.full():
            log.error(
                'notify: %s is behind, and loses "%s"', self.name, self._waiting.get_nowait().title
            )
        self._waiting.put_nowait(notice)

    async def deliver(self) -> None:
        """Sends what is posted, in order, until it is cancelled."""
        thread = ThreadPoolExecutor(1, "notify")
        try:
            while True:
                notice = await self._waiting.get()
                self._is_sending = True
                await self._keep_trying(notice, thread)
                self._is_sending = False
        finally:
            thread.shutdown(wait=False)

    async def _keep_trying(self, notice: Notice, thread: ThreadPoolExecutor) -> None:
        for tried in range(TRIES):
            if tried:
                await asyncio.sleep(self._first_pause * 2 ** (tried - 1))
            fault = await asyncio.get_running_loop().run_in_executor(thread, self.send, notice)
            if fault is None:
                return
            if not tried:
                log.warning("notify: %s will be tried again: %s", self.name, fault)
        log.error('notify: %s failed %d times, and loses "%s"', self.name, TRIES, notice.title)
