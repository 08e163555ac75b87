"""The text of a first configuration. A server's own words go in only through `quoted`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PureWindowsPath

from ce_gateway_llm.init.survey import KEY_ADVICE, ServedModel, SurveyedServer
from ce_gateway_llm.servers import LLAMA_CPP, OLLAMA, OTHER, VLLM

MOST_NAMED = 10

_OPENING = """\
# Written by `ce-gateway init`. The prices are examples, in US dollars.
# After an edit, run `ce-gateway check`, and `ce-gateway reload` if the gateway is running.

# Buyers connect here. The end of this file says how to go public. Keep your own servers out of
# their reach, so that nobody can go around the gateway.
[orchestrator]
listen = "127.0.0.1:8935"

# Buyers pay with API keys, which `ce-gateway customer add` makes.
[customers]

# The console, the metrics and the commands use this listener. Keep it private.
[admin]
listen = "127.0.0.1:8936"
"""
_CLOSING = """\
# To go public, point a name at this machine, and open ports 80 and 443. Set `listen` under
# [orchestrator] to "0.0.0.0:443", read https://letsencrypt.org/repository/, and uncomment these.
# [certificates]
# names = ["gpu.example.com"]
# agree_to_terms = true

# To be told when something breaks, put Apprise's URLs in this file, one to a line.
# [notify]
# urls_file = "notify.urls"
"""


def quoted(text: str) -> str:
    """A TOML string, which can neither end early nor drive a terminal."""
    escaped = (c if c.isprintable() else f"\\U{ord(c):08X}" for c in text.replace("\\", "\\\\"))
    return '"' + "".join(escaped).replace('"', '\\"') + '"'


def summary(server: SurveyedServer) -> str:
    if server.kind is OTHER:
        told = "no LLM server that is known here, so each call has a fixed price"
    else:
        names = [quoted(each.name) for each in server.offers[:MOST_NAMED]]
        more = len(server.offers) - len(names)
        told = f"{server.kind.name}, with {', '.join(names)}" + f" and {more} more" * bool(more)
    if server.wants_key:
        told += f"\n  It wants a key. If that is yours to give, {KEY_ADVICE}."
    return f"{server.url}: {told}"


def draft(servers: list[SurveyedServer]) -> str:
    lines = [_OPENING]
    if llms := [each for each in servers if each.kind is not OTHER]:
        lines += _llm_app(llms)
        lines += _models(llms)
    for number, server in enumerate((each for each in servers if each.kind is OTHER), 1):
        lines += _other_app(number, server)
    return "\n".join([*lines, _CLOSING])


def _runner(name: str, server: SurveyedServer) -> str:
    fields = f'id = "{name}", url = {quoted(server.url)}'
    if server.slots:
        fields += f", capacity = {server.slots}"
    if server.headers_file:
        fields += f", headers_file = {quoted(str(server.headers_file.absolute()))}"
    return f"  {{ {fields} }},"


def _llm_app(servers: list[SurveyedServer]) -> Iterator[str]:
    yield "# Each call goes to a runner that has its model, and waits while they are all full."
    yield "[apps.llm]\nrunners = ["
    for number, server in enumerate(servers, 1):
        if server.slots:
            yield f"  # {server.kind.name}. Its capacity is the calls that it runs at once."
        else:
            yield f"  # {server.kind.name}. Add `capacity = N`, the calls that it runs at once."
        yield _runner(f"llm{number}", server)
    yield "]\n# A dead server is noticed without this. A frozen one is not."
    has_health = all(each.kind in (LLAMA_CPP, VLLM) for each in servers)
    health = f'health_url = "{"/health" if has_health else "/v1/models"}"\n'
    if any(each.headers_file for each in servers):
        health = f"# It is asked with no key, so see that it needs none.\n# {health}"
    yield health


def _models(servers: list[SurveyedServer]) -> Iterator[str]:
    offered = defaultdict[str, list[tuple[SurveyedServer, ServedModel]]](list)
    for server in servers:
        for offer in server.offers:
            offered[offer.name.removesuffix(":latest")].append((server, offer))
    yield "# Buyers ask for a model by the name of its table. Remove a table to stop selling it."
    yield '[llm]\napps = ["llm"]\n'
    taken = set(offered)
    for name, hosts in offered.items():
        public = _without_path(name)
        if public in taken:
            public = name
        taken.add(public)
        yield f"[llm.models.{quoted(public)}]"
        if public != name:
            yield f"upstream_name = {quoted(name)}"
        yield from _terms(hosts)


def _without_path(name: str) -> str:
    """A server with no alias names a model by its file, whose place buyers need not see."""
    if name.startswith("/") or name.endswith(".gguf"):
        # A Windows path splits at both slashes.
        return PureWindowsPath(name).name.removesuffix(".gguf") or name
    return name


def _terms(hosts: list[tuple[SurveyedServer, ServedModel]]) -> Iterator[str]:
    kinds = {server.kind for server, _ in hosts}
    yield 'usd_per_million_input = "0.10"'
    if any(offer.generates for _, offer in hosts):
        if kinds == {LLAMA_CPP}:  # The others report cache hits only with a flag, or never.
            yield 'usd_per_million_cached_input = "0.02"'
        yield 'usd_per_million_output = "0.40"'
    else:
        yield "# It only embeds, so it has no price for output."
    if OLLAMA in kinds:
        yield "# The size of its context. Keep it at OLLAMA_CONTEXT_LENGTH, if you set that."
    else:
        yield "# The size of its context. Without this line, the gateway follows the server's."
    contexts = [offer.context or 0 for _, offer in hosts]
    yield (
        f"max_input_tokens = {max(contexts)}\n" if all(contexts) else "# max_input_tokens = 8192\n"
    )


def _other_app(number: int, server: SurveyedServer) -> Iterator[str]:
    name = "app" if number == 1 else f"app{number}"
    yield '# Each call to this app costs `price`. With unit = "hour", its time is charged instead.'
    yield f'[apps.{name}]\nprice = "0.01"\nunit = "fixed"'
    if number > 1:
        yield "# Requests for this host come here. If it is a copy of another app, add its runner"
        yield f'# to that one instead.\nhosts = ["{name}.localhost"]'
    yield "runners = ["
    yield _runner(name, server)
    yield "]\n"
