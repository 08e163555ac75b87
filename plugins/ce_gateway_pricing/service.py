"""Registers only the hooks that the settings need, so that what is off costs nothing."""

from ce_gateway.gateway import Config, Gateway
from ce_gateway_pricing.failures import Failures
from ce_gateway_pricing.jobs.ids import Ids
from ce_gateway_pricing.jobs.service import Jobs
from ce_gateway_pricing.mcp import Mcp
from ce_gateway_pricing.policies import (
    ChargedAbandoned,
    ChargedStatuses,
    FreeSessions,
    KnownPayers,
    NotForSale,
)
from ce_gateway_pricing.rules import Rules
from ce_gateway_pricing.settings import McpSettings, PricingSettings
from ce_gateway_pricing.words import PriceSentences


class Pricing:
    """The plugin in a running gateway.

    A change to its own sections starts it anew. `configure` follows those to the apps.
    """

    def __init__(self, gateway: Gateway) -> None:
        assert gateway.orchestrator is not None
        self._gateway, self._orchestrator = gateway, gateway.orchestrator
        self._failures = Failures(gateway.metrics)
        self._ids = Ids(gateway.store)
        self._jobs: Jobs | None = None
        self._mcp: Mcp | None = None
        settings = gateway.config.section(PricingSettings) or PricingSettings(rules=())
        rules = self._rules(settings)
        tools = gateway.config.section(McpSettings)
        if tools is not None:
            self._mcp = Mcp(tools, rules, self._ids, self._orchestrator.identify, self._failures)
            gateway.register(self._mcp)
        if tools is not None or any(rule.when for rule in settings.rules):
            gateway.register(NotForSale())
        if settings.charge_statuses:
            gateway.register(ChargedStatuses(settings.charge_statuses))
        if settings.charge_abandoned:
            gateway.register(ChargedAbandoned())
        self._list = PriceSentences(self._failures)
        gateway.register(self._list)
        gateway.register(self._failures)
        if gateway.admin_api is not None:
            gateway.admin_api.add("GET", "/api/prices", self._list.show)

    def configure(self, config: Config) -> None:
        if self._jobs is None and any(app.jobs for app in config.core.root_apps().values()):
            orchestrator = self._orchestrator
            self._jobs = Jobs(self._ids, orchestrator.identify, orchestrator.refund, self._failures)
            self._gateway.register(self._jobs)
        for part in (self._jobs, self._mcp, self._list):
            if part is not None:
                part.configure(config)

    def _rules(self, settings: PricingSettings) -> Rules:
        gateway = self._gateway
        if any(rule.is_by_body for rule in settings.rules):
            from ce_gateway_pricing.counting.rules import CountingRules

            rules: Rules = CountingRules(settings, self._failures)
        else:
            rules = Rules(settings.rules)
        if settings.rules:
            gateway.register(rules)
        if any(rule.price and rule.is_for_calls for rule in settings.rules):
            gateway.register(FreeSessions(rules))
        if any(rule.needs_key for rule in settings.rules):
            gateway.register(KnownPayers(rules, self._orchestrator.identify))
        return rules
