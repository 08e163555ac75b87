"""Every hook of the core. An implementation may be `def` or `async def`, and may take fewer
arguments. The `declare_*` hooks, `supply_certificate` and `check_settings` run before the event
loop, so they are `def`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import click

    from ce_gateway.addresses.destination import Destination
    from ce_gateway.backup import Restore
    from ce_gateway.commands import Flag
    from ce_gateway.config import Config
    from ce_gateway.demo import Scene
    from ce_gateway.flow import (
        EntryView,
        Flow,
        RunnerView,
        ServerView,
        SessionView,
        SseEvent,
        WebSocketMessage,
    )
    from ce_gateway.gateway import Gateway
    from ce_gateway.money import Exact, Price
    from ce_gateway.payments import Challenge, Payment, PriceLine, Quote, Unsettled, Usage
    from ce_gateway.settings import Section, SuppliedCertificate
    from ce_gateway.store import Store

hookspec = pluggy.HookspecMarker("ce_gateway")
hookimpl = pluggy.HookimplMarker("ce_gateway")


@hookspec
def requestheaders(flow: Flow) -> None:
    """A request's headers are in, its body is unread, and no slot or payment is taken.

    Setting `flow.response` answers it, and later plugins are not asked.
    """


@hookspec
def request(flow: Flow) -> None:
    """The request body has ended. If it was buffered, nothing has gone to the app yet."""


@hookspec
def responseheaders(flow: Flow) -> None:
    """The app's headers are in; nothing has gone to the client."""


@hookspec
def response(flow: Flow) -> None:
    """The response body has ended. If it was buffered, nothing has gone to the client yet."""


@hookspec
def error(flow: Flow) -> None:
    """The flow was refused or broke; `flow.error` says why. Never fires beside `response`."""


@hookspec
def websocket_message(flow: Flow, message: WebSocketMessage) -> None:
    """A whole message has arrived from either side, and has not been passed on."""


@hookspec
def sse_event(flow: Flow, event: SseEvent) -> None:
    """A whole server-sent event has arrived, and has not been passed on."""


@hookspec
def destination_policy(destination: Destination) -> bool | None:
    """An address from a peer's URL is about to be dialled.

    The first True or False decides. If every plugin returns None, it is refused.
    """


@hookspec
def discover(runners: list[dict[str, Any]], address: str, role: str) -> list[dict[str, Any]] | None:
    """One orchestrator's runner records are about to be published by `role`.

    Edit the list in place or return another.
    """


@hookspec
def choose_runners(flow: Flow, runners: list[ServerView]) -> Sequence[ServerView] | None:
    """A call at the root needs a runner. These are up, the best first. Narrow or reorder them."""


@hookspec
def runner_chosen(flow: Flow) -> None:
    """A single-shot call is about to be sent to `flow.runner`. It fires again after a failover."""


@hookspec
def declare_model_routes(config: Config) -> Mapping[str, Sequence[str]] | None:
    """Return the paths at the root that go by model, each with the apps that have models."""


@hookspec
def declare_models(config: Config) -> Sequence[str] | None:
    """Return the names of the models that are for sale, so that a key is limited to real ones."""


@hookspec
def choose_model(flow: Flow) -> str | None:
    """Name the model of a call at the root, before it is priced. With one runner, nobody asks."""


@hookspec
def runners_of_model(model: str, runners: list[ServerView]) -> Sequence[ServerView] | None:
    """Say which runners serve a model. It must be `def`: the answer is kept until they change."""


@hookspec
def inspect_runner(
    runner: ServerView, fetch: Callable[[str], Awaitable[tuple[int, bytes]]]
) -> Mapping[str, object] | None:
    """Return a single-shot runner's `facts`. `fetch(path)` gives the status and body of a GET.

    It is asked before the runner gets work, and then at each `heartbeat_interval`. A `Refusal`
    keeps one that is new, or coming back, from getting work.
    """


@hookspec
def session_started(session: SessionView) -> None:
    """A session has its slot and, if priced, its first payment."""


@hookspec
def session_ended(session: SessionView, reason: str, charged: int) -> None:
    """A session was released. `charged` is in the smallest unit of `session.rail`."""


@hookspec
def quote_price(flow: Flow, runner: RunnerView) -> Price | None:
    """Price a reservation, a call or a discovery listing. The first answer wins."""


@hookspec
def meter_usage(flow: Flow, runner: RunnerView) -> Usage | None:
    """No `quote_price` has answered. Return a meter, to charge this call for what it uses.

    For a discovery listing only its ceiling is read, which must be the largest that a call has.
    """


@hookspec
def list_prices(runner: RunnerView) -> Sequence[PriceLine] | None:
    """Say what your `quote_price` or `meter_usage` asks on an app or runner, for `/prices`."""


@hookspec
def meter_session_call(flow: Flow, session: SessionView) -> Usage | None:
    """Return a meter, to charge a call on a reserved session for what it uses."""


@hookspec
def charges_abandoned(flow: Flow) -> bool | None:
    """The client has left before any answer, and the app had its request. True charges it."""


@hookspec
def charged(entry: EntryView) -> None:
    """The entry of a paid call or session is stored, whether or not it has cost anything."""


@hookspec
def charges_status(flow: Flow, status: int) -> bool | None:
    """The app has answered with an error or a redirect to itself. True charges it all the same."""


@hookspec
def rail_rate(rail: str) -> Exact | None:
    """If this is your rail, return how many of its units make a dollar. Balance tokens need it."""


@hookspec
def identify_payer(flow: Flow) -> tuple[str, str] | None:
    """For `GET /balance`: return the rail and payer that the request's key belongs to."""


@hookspec
def find_payer(config: Config, store: Store, name: str) -> str | None:
    """An operator has given a name for a payer. Return its id, or raise `Refusal` for no such."""


@hookspec
def name_payers(config: Config, store: Store, payers: Sequence[str]) -> Mapping[str, str] | None:
    """For lists and exports, also with no gateway running: return the names of those you know."""


@hookspec
def ways_to_pay() -> Mapping[str, Mapping[str, object]] | None:
    """Return your entries for `ways_to_pay` in `GET /prices`, by name. Anyone can read them."""


@hookspec
def unsettled_funds(config: Config, store: Store) -> Sequence[Unsettled] | None:
    """For reports, also with no gateway running: what has been taken and is not yet money."""


@hookspec
def check_price(runner_id: str, price: Price) -> None:
    """A runner registers with a price. Raise `Refusal` if this rail cannot carry it."""


@hookspec
def advertise_price(price: Price) -> Mapping[str, object] | None:
    """Return this rail's fields for a discovery record. Raise `Refusal` if it cannot convert."""


@hookspec
def payment_challenge(flow: Flow, quote: Quote) -> Mapping[str, object] | Challenge | None:
    """A priced request carries no proof. Return this rail's fields for the one 402."""


@hookspec
def accept_payment(flow: Flow, quote: Quote) -> Payment | None:
    """Verify this rail's proof and change nothing. Return None if the request carries none."""


@hookspec
def settle() -> None:
    """Turn earned value into money. Called every `settle_interval`, one call at a time."""


@hookspec
def needs_attention() -> Sequence[Mapping[str, str]] | None:
    """Return what needs a person, each with a `kind`, a `subject`, `what` is wrong and `advice`."""


@hookspec
def status_fields() -> Mapping[str, object] | None:
    """Return this plugin's fields for `/status`, which anyone on the admin listener can read."""


@hookspec
def declare_hooks() -> object:
    """Return a module or class of further `@hookspec` functions."""


@hookspec
def declare_settings() -> Mapping[str, type[Section]] | None:
    """Return this plugin's configuration sections, by name."""


@hookspec
def declare_commands() -> Sequence[click.Command] | None:
    """Return subcommands for `ce-gateway`."""


@hookspec
def declare_flags() -> Sequence[Flag] | None:
    """Return flags that set this plugin's settings, for each command that reads them."""


@hookspec
def declare_demo() -> Sequence[Scene] | None:
    """Return scenes for `ce-gateway demo`."""


@hookspec
def takes_payments(config: Config) -> bool | None:
    """A built-in rail says whether it is on, so that `check` can refuse a price with no rail."""


@hookspec
def takes_play_money(config: Config) -> Mapping[str, bool] | None:
    """Say whether a section's money is play or real, by its name. A store takes only one kind."""


@hookspec
def restarts_on_reload() -> bool | None:
    """True if a reload may apply a change to this plugin's section by running its `startup` again.

    A plugin that is a file does so unless it returns False.
    """


@hookspec
def supply_certificate(config: Config) -> SuppliedCertificate | None:
    """Return a certificate that this plugin keeps, and the listeners that are to serve it."""


@hookspec
def check_settings(config: Config) -> None:
    """Every section is valid by itself. Raise `ConfigError` if they do not fit together."""


@hookspec
def open_store(gateway: Gateway) -> Store | None:
    """Return a store to use instead of the one in `data_dir`."""


@hookspec
def restoring(config: Config, restore: Restore) -> None:
    """A backup is about to replace the store. Keep it from taking your spent proofs again.

    The core voids every manifest, and keeps the `replay_keys` that the replaced store has.
    """


@hookspec
def startup(gateway: Gateway) -> None:
    """The store is open and nothing listens yet. Add listeners, routes, tasks and metrics."""
