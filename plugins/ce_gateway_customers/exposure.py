"""Whether buyers' API keys would cross a network with no TLS. Whoever reads a key can spend it."""

from ce_gateway import ConfigError
from ce_gateway.gateway import Config

_OR_INSIST = "On a network that you trust, set customers.allow_plain_http = true"


def require_tls(config: Config) -> None:
    """Raises `ConfigError`."""
    for setting, url in config.public_urls().items():
        if url.scheme == "http":
            raise ConfigError(
                f"{setting}: buyers would send their API keys to this host unencrypted; serve it "
                f"with TLS, and start it with https. {_OR_INSIST}"
            )
    if (orchestrator := config.core.orchestrator) is None or _is_behind_a_proxy(config):
        return
    ways_in = {"orchestrator": orchestrator, "edge": config.edge_before(orchestrator)}
    for role, listener in ways_in.items():
        if listener and not listener.listen.is_loopback and not listener.tls_cert_file:
            raise ConfigError(
                f"{role}.listen: other machines can reach {listener.listen}, and buyers' API keys "
                f"would come unencrypted; add [certificates] or {role}.tls_cert_file, or list the "
                f"proxy that ends TLS for you in proxy.trusted_proxies. {_OR_INSIST}"
            )


def _is_behind_a_proxy(config: Config) -> bool:
    """Beside an `[edge]`, trust in loopback is trust in that edge, and tells of no other proxy."""
    trusted = config.core.proxy.trusted_proxies
    return any(config.core.edge is None or not each.network.is_loopback for each in trusted)
