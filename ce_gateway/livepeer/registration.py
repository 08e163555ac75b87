"""A runner that sends heartbeats, as it is stored, and what a heartbeat may change. No I/O.

The older form of a heartbeat describes one app, which has the runner's id. The newer lists apps.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ce_gateway.apps.spec import DRAINING, InvalidRunner, RunnerSpec, parse_spec
from ce_gateway.errors import Refusal
from ce_gateway.runtime.ids import ID, random_id

MAX_APPS = 512
_OF_ONE_APP = ("runner_url", "app", "mode", "proxy", "capacity", "price_info", "status", "gpu")


class App(msgspec.Struct):
    """`omitted_at` is when its runner stopped listing it, in service time."""

    spec: RunnerSpec
    omitted_at: int | None = None


class Registration(msgspec.Struct, omit_defaults=True):
    """`seen_at` is service time; `epoch` numbers its O2R events. Without `spec`, it has `apps`."""

    spec: RunnerSpec | None
    secret_digest: str
    o2r: str
    epoch: int
    seen_at: int
    apps: dict[str, App] = {}
    seq: int | None = None
    #: A runner with apps is listed only once it has shown that it got its secret.
    unconfirmed: bool = False

    def members(self, runner_id: str) -> dict[str, App]:
        """By their ids in routes."""
        return self.apps if self.spec is None else {runner_id: App(self.spec)}

    @property
    def weight(self) -> int:
        """What it counts for against `max_runners`."""
        return len(self.apps) or 1


class Heartbeat(NamedTuple):
    """`runner_id` is empty for a runner that wants one made. It has either `spec` or `apps`."""

    runner_id: str
    spec: RunnerSpec | None
    apps: dict[str, RunnerSpec]
    seq: int | None
    wants_tokens: bool

    @classmethod
    def parse(cls, fields: object) -> "Heartbeat":
        if not isinstance(fields, dict) or not isinstance(fields.get("runner_id") or "", str):
            raise InvalidRunner("the body must be an object, and its runner_id a string")
        runner_id = fields.get("runner_id") or ""
        seq = fields.get("seq")
        if runner_id and not ID.fullmatch(runner_id):
            raise InvalidRunner('runner_id must be 1 to 128 letters, digits, "_" and "-"')
        if seq is not None and (type(seq) is not int or not 0 <= seq < 2**64):
            raise InvalidRunner("seq must be a whole number below 2^64")
        wants_tokens = fields.get("include_session_tokens") is True
        if "apps" not in fields:
            return cls(runner_id, parse_spec(fields), {}, seq, wants_tokens)
        return cls(runner_id, None, _apps(fields), seq, wants_tokens)


def _apps(fields: Mapping[str, Any]) -> dict[str, RunnerSpec]:
    listed = fields["apps"]
    apps = dict[str, RunnerSpec]()
    if not isinstance(listed, list) or len(listed) > MAX_APPS:
        raise InvalidRunner(f"apps must be a list of at most {MAX_APPS}")
    if mixed := [name for name in _OF_ONE_APP if fields.get(name)]:
        raise InvalidRunner(f"beside apps, {mixed[0]} belongs in each app")
    for number, each in enumerate(listed):
        app_id = each.get("id") or f"app-{random_id(8)}" if isinstance(each, dict) else None
        if not isinstance(app_id, str) or not ID.fullmatch(app_id) or app_id in apps:
            raise InvalidRunner(f"apps[{number}] must be an object with an id of its own, or none")
        try:
            apps[app_id] = parse_spec(each)
        except InvalidRunner as error:
            raise InvalidRunner(f"apps[{number}]: {error}") from None
    return apps


def require_newer(stored: Registration, seq: int | None) -> None:
    """A heartbeat that was overtaken must not bring back what its runner has dropped."""
    if stored.seq is not None and (seq is None or seq <= stored.seq):
        text = "seq must be higher than in the last heartbeat"
        raise Refusal(
            409, text, reason="stale_heartbeat", fields={"error": text, "seq": stored.seq}
        )


def with_draining(
    before: Mapping[str, App], listed: Mapping[str, RunnerSpec], now: int, busy: set[str]
) -> dict[str, App]:
    """An app that is no longer listed stays for as long as it is `busy` with sessions."""
    apps = {app_id: App(spec) for app_id, spec in listed.items()}
    for app_id in before.keys() & busy - apps.keys():
        app = before[app_id]
        spec = msgspec.structs.replace(app.spec, status=DRAINING)
        apps[app_id] = App(spec, now if app.omitted_at is None else app.omitted_at)
    return apps


decode_registration = msgspec.json.Decoder(Registration).decode
