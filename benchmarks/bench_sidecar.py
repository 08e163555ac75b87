"""What the README sells, beside Caddy: a sidecar's requests, paid chat calls and events."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trustme
import uvloop

from benchmarks import chats, llm_app, loads, peers
from benchmarks.measure import Result
from benchmarks.peers import HERE, Peer
from benchmarks.turns import Costs, interleaved, together

FEW_CONNECTIONS, SLOW_RATE, SLOW_SECONDS = 8, 40, 5


def run(folder: Path) -> Iterator[Result]:
    yield from targets(folder, rounds=7, seconds=2)
    yield from _other_loads(folder)


def targets(folder: Path, rounds: int, seconds: int) -> Iterator[Result]:
    """`seconds` is each proxy's share of a round."""

    def compared(running: Mapping[str, Peer], load: loads.TimedLoad) -> Costs:
        return interleaved(running, partial(load, seconds=seconds * len(running)), rounds)

    pem = folder / "tls.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    with ExitStack() as stack:
        start = stack.enter_context
        app = start(peers.app(folder))
        pair = {"Caddy": start(peers.caddy(folder, app)), "sidecar": start(peers.ours(folder, app))}
        trio = {**pair, "session": start(peers.ours(folder, app, "session"))}
        yield from _results("GET", compared(trio, loads.small_requests), sidecar=0.62, session=0.62)
        yield from _results("POST", compared(pair, loads.llm_posts), sidecar=0.58)
        http2 = {**pair, "Caddy": start(peers.caddy(folder, app, h2c=True))}
        cost = interleaved(http2, partial(loads.multiplexed, count=seconds * 12_000), rounds)
        yield from _results("HTTP/2 request", cost, sidecar=0.6)
        secure = {
            "Caddy": start(peers.caddy(folder, app, pem)),
            "sidecar": start(peers.ours(folder, app, tls=pem)),
        }
        yield from _results("Request on TLS", compared(secure, loads.small_requests), sidecar=0.65)
        trio = {
            **pair,
            "hooked": start(peers.ours(folder, app, plugins=[HERE / "event_policy.py"])),
        }
        cost = Costs([uvloop.run(loads.event_costs(trio, seconds)) for _ in range(rounds)])
        yield from _results("SSE event", cost, sidecar=0.95, hooked=1.1)
    with ExitStack() as stack:
        app = stack.enter_context(peers.app(folder, "llm_app.py"))
        seller = stack.enter_context(chats.seller(folder, app))
        pair = {"Caddy": stack.enter_context(peers.caddy(folder, app)), "metered": seller.peer}
        yield from _results(
            "Chat call", compared(pair, partial(chats.calls, seller.key)), metered=1.5
        )
        seller.require_charged(llm_app.ANSWER_TOKENS)
        cost = Costs([uvloop.run(chats.event_costs(pair, seller.key)) for _ in range(rounds)])
        seller.require_charged(llm_app.EVENTS)
        yield from _results("Chat event", cost, metered=1.05)


def _other_loads(folder: Path) -> Iterator[Result]:
    """Fewer requests share each turn of the loop and each commit, so each costs more."""
    with ExitStack() as stack:
        start = stack.enter_context
        app = start(peers.app(folder))
        free = {"Caddy": start(peers.caddy(folder, app)), "sidecar": start(peers.ours(folder, app))}
        llm = start(peers.app(folder, "llm_app.py"))
        seller = start(chats.seller(folder, llm))
        paid = {"Caddy": start(peers.caddy(folder, llm)), "metered": seller.peer}
        calls = partial(chats.calls, seller.key, seconds=4)
        for work, pair, load in (
            ("GET", free, partial(loads.small_requests, seconds=4)),
            ("POST", free, partial(loads.llm_posts, seconds=4)),
            ("Chat call", paid, calls),
        ):
            cost = interleaved(pair, partial(load, connections=FEW_CONNECTIONS), 3)
            yield from _results(f"{work}, {FEW_CONNECTIONS} connections", cost)
        slowly = partial(loads.paced, SLOW_RATE, SLOW_SECONDS)
        for work, pair, request in (
            ("GET", free, loads.SMALL_GET),
            ("POST", free, loads.LLM_POST),
            ("Chat call", paid, chats.request(seller.key)),
        ):
            yield from _results(
                f"{work}, {SLOW_RATE} a second", together(pair, partial(slowly, request))
            )
        cost = interleaved(paid, partial(calls, prompt=chats.LONG_PROMPT), 3)
        seller.require_charged(llm_app.ANSWER_TOKENS)
        yield from _results("Chat call, 100 KB prompt", cost)


def _results(work: str, cost: Costs, **targets: float) -> Iterator[Result]:
    for name in cost.names:
        yield Result(f"{work}: {name}", cost.of(name) * 1e6, "µs")
    for name in cost.names[1:]:
        ratio = cost.ratio(name, "Caddy")
        yield Result(f"{work}, {name} / Caddy", ratio, "x", at_most=targets.get(name))
