"""Runs in LangChain's environment. Prints the input and output tokens that each call reports."""

import json
import sys

from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, key, model, kind = sys.argv[1:]
openai = {"base_url": f"{url}/v1", "api_key": key, "model": model, "max_retries": 0}
chats = [
    ChatOpenAI(**openai, max_tokens=3, stream_usage=True),
    ChatAnthropic(base_url=url, api_key=key, model=model, max_retries=0),
]
if kind == "ollama":
    client = {"headers": {"Authorization": f"Bearer {key}"}}
    chats.append(ChatOllama(base_url=url, model=model, client_kwargs=client, num_ctx=512))

if kind == "embeddings":
    # Its check of lengths would download a tokenizer.
    embeddings = OpenAIEmbeddings(**openai, check_embedding_ctx_length=False)
    print(len(embeddings.embed_documents(["cat"] * 1000)))
else:
    used = []
    for chat in chats:
        first, *others = chat.stream("Tell me a long story.")
        for message in (sum(others, first), chat.invoke("Tell me a long story.")):
            used.append([message.usage_metadata[f"{each}_tokens"] for each in ("input", "output")])
    print(json.dumps(used))
