"""Asks servers what a configuration needs to know of them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec

from ce_gateway import ConfigError, Refusal
from ce_gateway.settings import parse_header_lines, read_text
from ce_gateway_llm.probes import MAX_CONTEXT, ListedModel, ask_kind, ask_loaded, ask_models
from ce_gateway_llm.servers import LLAMA_CPP, OLLAMA, OTHER, ServerKind
from ce_gateway_pricing.reading.fields import UNREADABLE

ASK_SECONDS, MAX_ANSWER = 10, 4 << 20
#: The most that the settings take.
MAX_MODELS, MAX_NAME, MAX_SLOTS = 1000, 1000, 10_000
KEY_ADVICE = 'put "Authorization: Bearer KEY" in a file, and run init with --headers-file FILE'


class ServedModel(NamedTuple):
    """A model as one server has it."""

    name: str
    context: int | None
    generates: bool = True


@dataclass
class SurveyedServer:
    """A server, and what it has told of itself."""

    url: str
    kind: ServerKind = OTHER
    offers: list[ServedModel] = field(default_factory=list)
    slots: int | None = None
    #: Whether it has answered 401, so that what it is may be hidden.
    wants_key: bool = False
    #: The file of the headers that it was asked with.
    headers_file: Path | None = None


async def survey(urls: list[str], headers_file: Path | None) -> list[SurveyedServer]:
    """Raises a `ConfigError` with a line for each server that cannot be sold as it is."""
    timeout = aiohttp.ClientTimeout(ASK_SECONDS)
    headers = _headers(headers_file)
    async with aiohttp.ClientSession(timeout=timeout, headers=headers) as http:
        servers = [SurveyedServer(url, headers_file=headers_file) for url in urls]
        found = await asyncio.gather(*(_Probe(http, each).result() for each in servers))
    if faults := [each for each in found if isinstance(each, str)]:
        raise ConfigError("\n".join(faults))
    return [each for each in found if isinstance(each, SurveyedServer)]


def _headers(file: Path | None) -> tuple[tuple[str, str], ...]:
    try:
        return parse_header_lines(read_text(file)) if file else ()
    except ValueError as error:
        raise ConfigError(f"--headers-file: {error}") from None


class _Probe:
    """The questions to one server."""

    def __init__(self, http: aiohttp.ClientSession, server: SurveyedServer) -> None:
        self._http = http
        self._server = server

    async def result(self) -> SurveyedServer | str:
        try:
            await self._ask()
        except Refusal as refusal:
            fault = refusal.message
        except TimeoutError:
            fault = f"it did not answer in {ASK_SECONDS} s"
        except aiohttp.ClientSSLError:
            fault = "TLS failed; check its certificate, or whether it speaks plain http://"
        except aiohttp.ClientConnectorError:
            fault = "cannot connect; check the address, and that the server is running"
        except aiohttp.ClientError:
            fault = "it gave no HTTP answer; check the port, and http:// or https://"
        else:
            return self._server
        return f"{self._server.url}: {fault}"

    async def _ask(self) -> None:
        server = self._server
        status, listing = await ask_models(self._fetch)
        if status == 401:
            # LLM servers guard their API and leave their root open. Another app may have a login.
            if server.headers_file or (await self._fetch("/"))[0] != 401:
                raise self._locked_out()
            server.wants_key = True
        listed = [each for each in listing or () if 0 < len(each.id) <= MAX_NAME]
        server.kind = await ask_kind(listed, self._fetch)
        if server.kind is OTHER:
            return
        if len(listed) > MAX_MODELS:
            raise Refusal(502, f"it lists over {MAX_MODELS} models; write the file by hand")
        if server.kind is OLLAMA:
            server.offers = await self._offers_of_ollama(listed)
        else:
            server.offers = [ServedModel(each.id, each.context) for each in listed]
        if server.kind is LLAMA_CPP:
            server.slots = _count((await self._object("/props")).get("total_slots"), MAX_SLOTS)
        if not server.offers:
            raise Refusal(502, f"this {server.kind.name} has no model of its own; give it one")

    async def _offers_of_ollama(self, listed: list[ListedModel]) -> list[ServedModel]:
        loaded = await ask_loaded(self._fetch)
        offers = []
        for model in listed:
            shown = await self._object("/api/show", {"model": model.id})
            if shown.get("remote_host"):
                continue  # It runs in Ollama's cloud, at the seller's expense.
            context = loaded.get(model.id)
            if context is None and isinstance(info := shown.get("model_info"), dict):
                context = info.get(f"{info.get('general.architecture')}.context_length")
            abilities = shown.get("capabilities")
            generates = not isinstance(abilities, list) or "completion" in abilities
            offers.append(ServedModel(model.id, _count(context, MAX_CONTEXT), generates))
        return offers

    async def _object(self, path: str, question: object = None) -> dict[str, Any]:
        status, body = await self._fetch(path, question)
        if status == 401:
            raise self._locked_out()
        with suppress(*UNREADABLE):
            if status == 200:
                return msgspec.json.decode(body, type=dict[str, Any])
        return {}

    def _locked_out(self) -> Refusal:
        if self._server.headers_file:
            return Refusal(401, "it does not take the key in --headers-file")
        return Refusal(401, f"it wants a key; {KEY_ADVICE}")

    async def _fetch(self, path: str, question: object = None) -> tuple[int, bytes]:
        method = "GET" if question is None else "POST"
        url = self._server.url + path
        async with self._http.request(method, url, json=question, allow_redirects=False) as answer:
            body = bytearray()
            # An app may answer any path with a stream that never ends.
            with suppress(TimeoutError):
                while len(body) < MAX_ANSWER and (chunk := await answer.content.readany()):
                    body += chunk
            return answer.status, bytes(body)


def _count(value: object, most: int) -> int | None:
    return value if type(value) is int and 0 < value <= most else None
