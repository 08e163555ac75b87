"""Answers as servers write them."""

import json

SSE, LINES, JSON = "text/event-stream", "application/x-ndjson", "application/json"
DONE = b"data: [DONE]\n\n"


def wire(kind, value):
    text = json.dumps(value, separators=(",", ":")).encode()
    return {SSE: b"data: %s\n\n", LINES: b"%s\n", JSON: b"%s"}[kind] % text


def delta(text, **more):
    return {"choices": [{"delta": {"content": text}, "finish_reason": None}], **more}


def counts(prompt, output, **more):
    return {"prompt_tokens": prompt, "completion_tokens": output, **more}


def asking(content, **more):
    return {"messages": [{"role": "user", "content": content}], **more}


FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": counts(10, 7, prompt_tokens_details={"cached_tokens": 4})}
