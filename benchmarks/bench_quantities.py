"""CPU for a call under a rule with a count, and for one that such a rule does not match.

Every gateway gets the same chat request on a key, and the same answer, so only the price differs.
"""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import chats, llm_app, peers
from benchmarks.measure import Result
from benchmarks.peers import DIRECT
from benchmarks.turns import interleaved

EACH = {"price": "0.000001", "max_count": 100_000}
OF_REQUEST = EACH | {"unit": "character", "count": "characters(request.messages[0].content)"}
OF_ANSWER = EACH | {"unit": "token", "count": "response.usage.completion_tokens"}
ELSEWHERE = OF_REQUEST | {"paths": ["/v1/audio/speech"]}
#: Two runs of the same gateway differ by about this much.
NOISE = 0.03


def run(folder: Path) -> Iterator[Result]:
    with peers.app(folder, "llm_app.py") as app, ExitStack() as stack:

        def seller(*rules: object, **sections: object) -> chats.Seller:
            sections |= {"pricing": {"rules": list(rules)}} if rules else {}
            return stack.enter_context(chats.seller(folder, app, **sections))

        sellers = {
            "chat": seller(),
            "unmatched": seller(ELSEWHERE),
            "request": seller(OF_REQUEST, llm=None),
            "answer": seller(OF_ANSWER, llm=None),
        }
        keys = {each.peer.pid: each.key for each in sellers.values()}
        cost = interleaved(
            {name: each.peer for name, each in sellers.items()},
            lambda peer: chats.calls(keys[peer.pid], peer, seconds=4),
        )
        for name in ("chat", "unmatched"):
            sellers[name].require_charged(llm_app.ANSWER_TOKENS)
        _require_usage(sellers["request"], {"character": len(chats.PROMPT)})
        _require_usage(sellers["answer"], {"token": llm_app.ANSWER_TOKENS})
    yield Result("metered chat call", cost.of("chat") * 1e6, "µs")
    for name in ("request", "answer"):
        yield Result(f"count of the {name} / chat call", cost.ratio(name, "chat"), "x", at_most=1)
    unmatched = cost.ratio("unmatched", "chat")
    yield Result("chat call beside a count rule / without", unmatched, "x", at_most=1 + NOISE)


def _require_usage(seller: chats.Seller, usage: dict[str, int]) -> None:
    asked = urllib.request.Request(f"{seller.admin}/charges?limit=150", None, seller.operator)
    with DIRECT.open(asked) as answer:
        served = [each for each in json.load(answer)["charges"] if each["outcome"] == "served"]
    if not served or any(each["usage"] != usage for each in served):
        raise RuntimeError(f"wrong charges: {served[:3]}")
