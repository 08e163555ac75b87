"""What affinity gains on real llama-servers. It is skipped without them."""

import asyncio
import json
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks import chats, peers
from benchmarks.measure import LOAD_CORE, TESTED_CORE, Result, free_port
from benchmarks.peers import HERE

TOOLS = HERE.parent / ".tools"
CONVERSATIONS, TURNS, WORDS = 5, 5, 60
_WORDS = "river stone market engine winter garden letter signal harbour copper window forest"


def results(folder: Path) -> Iterator[Result]:
    program, weights = (
        shutil.which("llama-server", path=TOOLS / "bin"),
        TOOLS / "models/smollm2.gguf",
    )
    if program is None or not weights.exists():
        return
    for name, affinity in (("with affinity", True), ("by turns", False)):
        with ExitStack() as stack:
            runners = []
            for core in (LOAD_CORE, TESTED_CORE, LOAD_CORE):
                port = free_port()
                command = [program, "--offline", "--no-webui", "--model", weights, "--port", port]
                command += ["--host", "127.0.0.1", "--threads", 1, "--parallel", 4, "-c", 8192]
                server = stack.enter_context(peers.server(command, port, folder, core))
                _until_loaded(server.urls[0])
                runners.append({"url": server.urls[0], "capacity": 4})
            llm = {"models": {"bench": chats.PRICES}, "affinity": affinity}
            apps = {"chat": {"runners": runners}}
            seller = stack.enter_context(chats.seller(folder, "", apps=apps, llm=llm))
            cached, prompts, firsts = zip(*uvloop.run(_converse(seller)), strict=True)
        yield Result(f"Prompt tokens from the cache, {name}", 100 * sum(cached) / sum(prompts), "%")
        yield Result(f"Time to the first token, median, {name}", median(firsts) * 1000, "ms")


def _until_loaded(url: str) -> None:
    for _ in range(600):
        with suppress(OSError), peers.DIRECT.open(f"{url}/health"):
            return
        time.sleep(0.1)
    raise RuntimeError("llama-server did not load its model")


async def _converse(seller: chats.Seller) -> list[tuple[int, int, float]]:
    """For each turn but the first: its cached and prompt tokens, and its first token's time.

    One turn runs at a time, so that the servers do not take each other's cores.
    """
    rng, turns = random.Random(0), []
    histories: list[list[dict[str, str]]] = [[] for _ in range(CONVERSATIONS)]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {seller.key}"}) as http:
        for turn in range(TURNS):
            for history in rng.sample(histories, len(histories)):
                text = " ".join(rng.choices(_WORDS.split(), k=WORDS))
                history.append({"role": "user", "content": f"Make a story of these: {text}"})
                measured = await _turn(http, seller.peer.urls[0], history)
                turns += [measured] * (turn > 0)
    return turns


async def _turn(
    http: aiohttp.ClientSession, url: str, history: list[dict[str, str]]
) -> tuple[int, int, float]:
    body = {"model": "bench", "messages": history, "max_tokens": 12, "temperature": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    began, first, said = time.perf_counter(), 0.0, ""
    async with asyncio.timeout(120), http.post(url + chats.CHAT, json=body | streamed) as answer:
        answer.raise_for_status()
        async for line in answer.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                said += "".join(each["delta"].get("content") or "" for each in event["choices"])
                first = first or (time.perf_counter() - began if said else 0)
    history.append({"role": "assistant", "content": said})
    usage = event["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"], first
