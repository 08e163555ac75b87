"""LangChain, unmodified, on each real server."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.llm.prices import PRICES, used
from tests.support.llama import MODEL, LlamaServer
from tests.support.ollama import Ollama
from tests.support.programs import TOOLS, need

CLIENT = Path(__file__).with_name("langchain_client.py")
SERVERS = {
    "llama.cpp": LlamaServer,
    "ollama": Ollama,
    "embeddings": lambda folder: LlamaServer(
        folder, "--embeddings", "--pooling", "mean", "-np", 64
    ),
}


@pytest.fixture
def langchain(selling, stack, tmp_path):
    async def run(kind):
        python = need("python", TOOLS / "langchain" / "bin", only_there=True)
        stack.push_async_callback((server := SERVERS[kind](tmp_path / "server")).kill)
        models = {MODEL: PRICES | {"max_output_tokens": 6}}
        seller = await selling(url=(await server.start()).url, models=models)
        process = await asyncio.create_subprocess_exec(
            *(
                "setpriv",
                "--pdeathsig=KILL",
                python,
                CLIENT,
                seller.url,
                seller.secret,
                MODEL,
                kind,
            ),
            env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "LANGSMITH_TRACING": "false"},
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
        assert process.returncode == 0
        return json.loads(output), await seller.charges()

    return run


@pytest.mark.parametrize(("kind", "calls"), [("llama.cpp", 4), ("ollama", 6)])
async def test_each_chat_costs_what_langchain_reports(langchain, kind, calls):
    reported, entries = await langchain(kind)
    charged = [[plain + cached, output] for plain, cached, output in map(used, entries)]
    # LangChain misses an input count that comes only at a stream's start, as llama.cpp's does.
    assert charged == [[prompt or reported[0][0], output] for prompt, output in reported]
    assert [each["estimated"] for each in entries] == [False] * calls


async def test_a_batch_of_a_thousand_texts_is_served(langchain):
    vectors, (entry,) = await langchain("embeddings")
    assert (vectors, used(entry)) == (1000, (1000, 0, 0))
