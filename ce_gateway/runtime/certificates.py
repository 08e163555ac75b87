"""A listener's certificate, which follows its files."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path

from ce_gateway.settings import Listener
from ce_gateway.settings.section import server_tls

log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, role: str, settings: Listener) -> None:
        self._role = role
        self._settings = settings
        self._seen = self._files()
        try:
            self.context = settings.tls()
        except ValueError:
            if settings.supplied_name is None:
                raise
            self.context = server_tls()  # Handshakes fail until its plugin has written the file.

    def refresh(self) -> None:
        """Until a renewed certificate and its key are both in place, the old pair stays."""
        if self.context is None or (files := self._files()) == self._seen:
            return
        self._seen = files
        try:
            renewed = self._settings.tls()
        except ValueError as error:
            log.warning("%s keeps its old certificate: %s", self._role, error)
            return

        def choose(connection: ssl.SSLObject | ssl.SSLSocket, name: object, old: object) -> None:
            assert renewed is not None
            connection.context = renewed

        # Loading into the old context would leave a key of another type in use beside the new one.
        self.context.sni_callback = choose
        log.info("%s has a new certificate", self._role)

    def _files(self) -> object:
        return fingerprint(self._settings.tls_cert_file, self._settings.tls_key_file)


def fingerprint(*files: Path | None) -> object:
    """It differs once any of them has been written, replaced or removed."""
    found = {}
    for file in filter(None, files):
        with suppress(OSError):
            stat = file.stat()
            found[file] = stat.st_ino, stat.st_size, stat.st_ctime_ns
    return found
