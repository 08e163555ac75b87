"""The operator's plugin in the benchmark of events: it looks at each one."""

from ce_gateway import Flow, SseEvent, hookimpl


@hookimpl
def sse_event(flow: Flow, event: SseEvent) -> None:
    if event.data == "[secret]":
        event.drop()
