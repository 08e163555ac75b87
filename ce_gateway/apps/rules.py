"""What the operator's settings demand of every runner, static or not."""

import re

from ce_gateway.addresses.template import ProxyTemplate
from ce_gateway.apps.spec import SINGLE_SHOT, InvalidRunner, RunnerSpec
from ce_gateway.settings import suggestion
from ce_gateway.settings.core import OrchestratorSettings

_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def needs_dns_label(spec: RunnerSpec, settings: OrchestratorSettings) -> bool:
    """Whether the runner's id will stand in a host name."""
    template = settings.proxy_url_template
    in_host = template is not None and ProxyTemplate(template).in_host
    return in_host and spec.proxy and spec.mode == SINGLE_SHOT


def generated_id(suffix: str, spec: RunnerSpec | None, settings: OrchestratorSettings) -> str:
    return f"runner{'-' if spec and needs_dns_label(spec, settings) else '_'}{suffix}"


def check_fit(runner_id: str, spec: RunnerSpec, settings: OrchestratorSettings) -> None:
    if needs_dns_label(spec, settings) and not _DNS_LABEL.fullmatch(runner_id):
        raise InvalidRunner("the id goes into a host name, so it must be a lowercase DNS label")
    if spec.pool and spec.pool not in settings.pools:
        hint = suggestion(spec.pool, settings.pools)
        raise InvalidRunner(f'pool "{spec.pool}" is not in [orchestrator.pools]{hint}')


def slot_limits(runner_id: str, spec: RunnerSpec, settings: OrchestratorSettings) -> dict[str, int]:
    """Each count that a session of this runner takes a slot in, with its limit."""
    limits = {f"runner:{runner_id}": spec.capacity}
    for name, pool in settings.pools.items():
        if name == spec.pool or runner_id in pool.runners or spec.app in pool.apps:
            limits[f"pool:{name}"] = pool.capacity
    return limits
