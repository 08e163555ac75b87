"""HTTPS with no other program: gets and renews a certificate by ACME."""

from yarl import URL

from ce_gateway import ConfigError, hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Address, Listener, Section, SuppliedCertificate, suggestion
from ce_gateway_certificates.settings import FILE, ROLE, CertificateSettings

#: Their clients are the operator's own tools, which mostly come by address and not by name.
ONLY_IF_NAMED = ("admin", "node", "node.tunnel")


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {ROLE: CertificateSettings}


@hookimpl
def supply_certificate(config: Config) -> SuppliedCertificate | None:
    if (settings := config.section(CertificateSettings)) is None:
        return None
    others = {role: each for role, each in config.listeners().items() if role != ROLE}
    for role in settings.listeners:
        if role not in others:
            raise ConfigError(
                f'certificates.listeners: no section "{role}" listens{suggestion(role, others)}'
            )
        if others[role].tls_cert_file:
            raise ConfigError(
                f"certificates.listeners: [{role}] has a tls_cert_file of its own; remove one"
            )
    roles = settings.listeners or [role for role in others if _is_default(role, others[role])]
    name, *aliases = settings.names
    return SuppliedCertificate(config.core.data_dir / FILE, name, tuple(roles), tuple(aliases))


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(CertificateSettings)) is None:
        return
    if not (secured := _secured(config)):
        raise ConfigError(
            "certificates: no listener would use the certificate; give one a public address, such "
            'as orchestrator.listen = "0.0.0.0:443", or name it in certificates.listeners'
        )
    ours, edge = config.core.orchestrator, config.core.edge
    if ours and ours.service_url and "orchestrator" in secured:
        url = URL(ours.service_url)
        if url.scheme == "http" and url.raw_host in settings.names:
            raise ConfigError("orchestrator.service_url: with [certificates], start it with https")
    ports = {each.listen.port: role for role, each in secured.items()}
    for url in (URL(route.upstream) for route in (edge.routes if edge else ())):
        is_local = Address(url.raw_host or "", 0).is_loopback
        if is_local and url.scheme != "https" and url.port in ports:
            raise ConfigError(
                f"edge.routes: {url} has no TLS, but [certificates] gives [{ports[url.port]}] "
                'TLS; set certificates.listeners = ["edge"]'
            )


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(CertificateSettings)) is not None:
        from ce_gateway_certificates.certificate import Certificate
        from ce_gateway_certificates.listener import HttpListener

        await Certificate(gateway, settings).start()
        HttpListener(gateway, settings, list(_secured(gateway.config)))


def _is_default(role: str, listener: Listener) -> bool:
    return not (role in ONLY_IF_NAMED or listener.listen.is_loopback or listener.tls_cert_file)


def _secured(config: Config) -> dict[str, Listener]:
    file = config.core.data_dir / FILE
    return {role: each for role, each in config.listeners().items() if each.tls_cert_file == file}
