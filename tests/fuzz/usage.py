"""Fuzzes the reading of LLM requests, and of the usage in their answers.

    pip install atheris && python tests/fuzz/usage.py -max_total_time=60

An input is four bytes of choices, a request, a zero byte, and the app's answer.
"""

import itertools
import json
import random
import re
import sys
import tempfile
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["ce_gateway_llm"]):
    from ce_gateway import Refusal, Response
    from ce_gateway.payments.tariffs import ByUsage, Served
    from ce_gateway_llm.catalog import Catalog
    from ce_gateway_llm.meter import Meter
    from ce_gateway_llm.orders import read_order
    from ce_gateway_llm.routes import METERED
    from ce_gateway_llm.settings import LlmSettings

PRICES = {"usd_per_million_input": "1", "usd_per_million_cached_input": "0.5"}
LIMITS = {"max_output_tokens": 50, "max_input_tokens": 2000, "max_choices": 3}
CATALOG = Catalog(LlmSettings(models={"m": PRICES | LIMITS | {"usd_per_million_output": "4"}}))
PATHS = list(METERED)
SSE, LINES, JSON = KINDS = "text/event-stream", "application/x-ndjson", "application/json"
LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
#: The keys that the gateway may rewrite.
OURS = {"model", "options", "stream_options", *LIMIT_NAMES}


def ordered(body, route):
    """A request is refused, or else the app gets it with limits that the hold covers."""
    try:
        order = read_order(body, route, CATALOG, "app")
    except Refusal as refusal:
        assert refusal.status in (400, 404)
        return None
    assert 0 <= order.estimated_input() <= order.max_input
    assert Meter(order).ceiling <= order.model.largest_hold
    try:
        # Numbers stay text, since some are too long for Python.
        given, sent = (
            json.loads(each.decode(errors="surrogateescape"), parse_float=str, parse_int=Number)
            for each in (body, order.body)
        )
    except RecursionError:
        return order
    assert sent["model"] == "m"
    assert all(sent.get(name) == given.get(name) for name in (given.keys() | sent.keys()) - OURS)
    if route.limit:
        limits = {int(sent[name]) for name in LIMIT_NAMES if name in sent}
        limits.add(int((sent["options"] if route.limit == "num_predict" else sent)[route.limit]))
        choices = max(int(sent.get(name) or 1) for name in ("n", "n_cmpl", "best_of"))
        (limit,) = limits
        assert 1 <= limit * choices * prompts_in(sent, route) <= order.max_output
        if route.asks_for_usage and sent.get("stream"):
            assert sent["stream_options"]["include_usage"] is True
    return order


class Number(str):
    """A whole number of JSON's."""


def prompts_in(sent, route):
    """A list of numbers is one prompt, in tokens."""
    prompt = sent.get("prompt") if route.batches else None
    is_batch = isinstance(prompt, list) and not all(isinstance(each, Number) for each in prompt)
    return len(prompt) if is_batch else 1


def metered(order, kind, chunks, is_whole):
    """What the client gets, and what it is charged."""
    tariff = ByUsage(int(Meter(order).ceiling * 10**18), meter := Meter(order))
    feed = tariff.reader(Response.make(200, b"", {"Content-Type": kind}))
    passed = b"".join(map(feed, chunks))
    if is_whole:
        passed += feed(b"")
    else:
        tariff.client_left()
    cost, charge = meter.cost(), tariff.charge(Served.ALL, 0, tariff.price)
    assert 0 <= charge.amount <= tariff.price
    assert charge.amount == min(cost.usd, meter.ceiling) * 10**18
    assert min(cost.usage.values(), default=0) >= 0
    rates = {"input_tokens": 1, "cached_input_tokens": Fraction(1, 2), "output_tokens": 4}
    assert cost.usd * 10**6 == sum(rates[name] * count for name, count in cost.usage.items())
    return passed if is_whole else None, charge


def cuttings(answer, seed):
    yield [answer]
    for end in b"\n", b"\n\n":
        *pieces, rest = answer.split(end)
        yield [*(piece + end for piece in pieces), rest]
    cuts = sorted(random.Random(seed).choices(range(len(answer) + 1), k=8))
    yield [answer[a:b] for a, b in itertools.pairwise([0, *cuts, len(answer)])]


def is_regular(answer, route, kind):
    """Text events are counted by their look, so a broken one counts only if it is not parsed."""
    for line in answer.splitlines():
        if re.search(rb'"delta":\{"content":"[^"]', line):
            tally = route.tally()
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                if line.startswith(start := b"data:" * (kind == SSE)):
                    tally.event(line.removeprefix(start))
            if tally.deltas != 1:
                return False
    return True


def read(data):
    path, kind, is_whole, seed = data[:4].ljust(4)
    body, _, answer = data[4:].partition(b"\0")
    route, kind = METERED[PATHS[path % len(PATHS)]], KINDS[kind % len(KINDS)]
    order = ordered(body, route) or ordered(b'{"model": "m", "stream": true}', route)
    ways = {tuple(filter(None, chunks)) for chunks in cuttings(answer, seed)}
    first, *others = (metered(order, kind, chunks, is_whole % 2) for chunks in ways)
    if is_regular(answer, route, kind):
        assert all(each == first for each in others), (first, others)
    assert first[0] in (answer, None) or order.hides_usage


def seeds():
    def text(value):
        return json.dumps(value, separators=(",", ":")).encode()

    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    typed = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
    cached = {"cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
    timings = {"timings": {"prompt_n": 5, "cache_n": 4, "predicted_n": 3}}
    openai = [{"choices": [{"delta": {"content": "a"}}]}] * 3
    answers = {
        "/v1/chat/completions": [*openai, {"choices": [], "usage": usage}],
        "/chat/completions": [*openai, {"choices": [{"finish_reason": "stop"}], **timings}],
        "/v1/completions": [{"choices": [{"text": "a"}]}, {"error": {"message": "no"}}],
        "/v1/embeddings": [{"usage": usage}],
        "/v1/responses": [
            {"type": "response.output_text.delta"},
            {"type": "response.completed", "response": {"usage": typed}},
        ],
        "/v1/messages": [
            {"type": "message_start", "message": {"usage": typed | cached}},
            {"type": "content_block_delta"},
            {"type": "message_delta", "usage": typed},
        ],
        "/api/chat": [
            {"message": {"content": "a"}},
            {"done": True, "prompt_eval_count": 9, "eval_count": 3},
        ],
        "/completion": [
            {"content": "a"},
            {"stop": True, "tokens_evaluated": 9, "tokens_predicted": 3, **timings},
        ],
    }
    requests = [
        {"stream": True, "messages": [{"content": "hi"}], "max_tokens": 7, "n": 2},
        {"prompt": ["a", [1]], "input": ["a", "b"], "n_predict": -1, "options": {"num_predict": 9}},
        {"stream": True, "stream_options": {"include_usage": True}, "images": ["QUJD" * 260]},
    ]
    for (path, events), request in itertools.product(answers.items(), requests):
        forms = {
            SSE: b"".join(b"data: %s\n\n" % text(each) for each in events) + b"data: [DONE]\n\n",
            LINES: b"".join(text(each) + b"\n" for each in events),
            JSON: text(events[-1]),
        }
        for kind, answer in forms.items():
            choices = bytes([PATHS.index(path), KINDS.index(kind), 1, 0])
            yield choices + text({"model": "m", **request}) + b"\0" + answer


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], read)
    atheris.Fuzz()
