"""Hide email addresses in server-sent events, and drop events named "debug"."""

import re

from ce_gateway import SseEvent, hookimpl

EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+")


@hookimpl
def sse_event(event: SseEvent) -> None:
    if event.event == "debug":
        event.drop()
    event.data = EMAIL.sub("[email]", event.data)
