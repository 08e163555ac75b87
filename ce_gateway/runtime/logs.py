"""Log lines for a terminal, or as JSON."""

import json
import logging
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from time import monotonic

from ce_gateway.runtime.ids import request_id

#: The serial number of the request being served.
current_request: ContextVar[int] = ContextVar("current_request", default=0)

# Paths, queries and user names of URLs hold API keys and session ids, also in libraries' errors.
_URL = re.compile(
    r"""\b([a-z][a-z0-9+]{1,15}://)(?:[^\s/?#"]*@)?([^\s/?#'",)]+)([/?#][^\s"]*[^\s'",)])?""",
    re.IGNORECASE,
)
_CONTROL = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


def without_secrets(text: str) -> str:
    """Cut every URL down to its origin."""
    return _URL.sub(lambda url: url[1] + url[2] + ("/..." if url[3] else ""), text)


def printable(text: str) -> str:
    """Users' text can neither start a line of its own nor drive the terminal."""
    return text.translate(_CONTROL)


class Warnings:
    """For a fault that every request meets: each is logged once a minute at most."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._quiet_until: dict[str, float] = {}

    def warn(self, fault: str, detail: str = "") -> None:
        """`detail` ends the line, and may differ each time that the same fault is met."""
        if len(self._quiet_until) > 1000:
            self._quiet_until.clear()
        if self._quiet_until.get(fault, 0) <= monotonic():
            self._quiet_until[fault] = monotonic() + 60
            self._logger.warning("%s%s", fault, detail)


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = without_secrets(record.getMessage())
        request = request_id(serial) if (serial := current_request.get()) else ""
        trace = without_secrets(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            fields = {
                "time": time,
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
                "request_id": request,
                "exception": trace,
            }
            return json.dumps({name: value for name, value in fields.items() if value})
        line = f"{time[:23]}Z {record.levelname:<7} {message}{f' [{request}]' if request else ''}"
        return "\n    ".join(map(printable, (line, *trace.splitlines())))


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(as_json))
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # Libraries stay at WARNING: their debug lines hold request bodies.
    for name in ("ce_gateway", *(name for name in sys.modules if name.startswith("ce_gateway_"))):
        logging.getLogger(name.partition(".")[0]).setLevel(level.upper())
