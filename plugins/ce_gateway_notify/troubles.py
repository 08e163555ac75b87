"""What is wrong with this process now, in words that may leave the machine."""

import asyncio
from collections.abc import Iterator, Mapping

import msgspec
from pydantic import SecretStr

from ce_gateway import Refusal
from ce_gateway.gateway import Gateway, without_secrets
from ce_gateway.settings import Section

STORE = "store"
ASK_SECONDS, MAX_NAME, MAX_DETAIL = 5, 150, 300
SHORTEST_KEY = 12
#: A shutdown is no fault, and each app that is down is named by itself.
_NOT_TOLD = ("gateway", "apps")
#: A failed price rule's error may quote a buyer's answer.
_UNQUOTED = {"rule": "It fails on its app's answers; `ce-gateway attention` says how."}


class Trouble(msgspec.Struct, frozen=True):
    """One thing that is wrong."""

    #: The same for as long as it lasts, and on every replica.
    name: str
    detail: str
    #: The plugin whose `needs_attention` has named it.
    source: str = ""


class Inspection:
    """One look at the gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._secrets = sorted(_secrets(gateway.config.core), key=len, reverse=True)
        self.troubles: dict[str, Trouble] = {}
        #: The plugins that gave no answer, whose troubles may therefore go on.
        self.silent: set[str] = set()

    async def take(self) -> "Inspection":
        gateway = self._gateway
        for name, fault in gateway.faults().items():
            if fault and name not in _NOT_TOLD:
                self._add(name, fault)
        for name, why in gateway.apps_down().items():
            self._add(f"app {name}", f"no runner is up ({why})")
        for hook in gateway.hooks.needs_attention.implementations:
            try:
                async with asyncio.timeout(ASK_SECONDS):
                    concerns = await hook.call()
            except (Refusal, TimeoutError):
                self._note_silence(hook.plugin)
            else:
                for concern in concerns or ():
                    self._add_concern(concern, hook.plugin)
        return self

    def _note_silence(self, plugin: str) -> None:
        self.silent.add(plugin)
        if not self._gateway.store.fault:
            self._add(f"plugin {plugin}", "it cannot say what needs a person; see the log")

    def _add_concern(self, concern: Mapping[str, object], plugin: str) -> None:
        kind, subject, what, advice = (
            str(concern.get(key, "")) for key in ("kind", "subject", "what", "advice")
        )
        detail = _UNQUOTED.get(kind) or f"{what.rstrip('.')}. {advice}"
        self._add(f"{kind} {subject}", detail, plugin)

    def _add(self, name: str, detail: str, source: str = "") -> None:
        name = self._plain(name, MAX_NAME)
        self.troubles[name] = Trouble(name, self._plain(detail, MAX_DETAIL), source)

    def _plain(self, text: str, most: int) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "...")
        text = without_secrets(text)[:most].strip()
        return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def _secrets(section: Section) -> Iterator[str]:
    for _, value in section:
        if isinstance(value, SecretStr):
            yield (secret := value.get_secret_value())
            # A file of headers has its key among other words, and a peer may quote that alone.
            yield from (word for word in secret.split() if len(word) >= SHORTEST_KEY)
        elif isinstance(value, Section):
            yield from _secrets(value)
