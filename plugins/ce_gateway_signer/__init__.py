"""The remote signer: pays orchestrators in tickets for clients that hold no key."""

from typing import TYPE_CHECKING

from ce_gateway import ConfigError, hookimpl
from ce_gateway.settings import Section
from ce_gateway_signer import hookspecs
from ce_gateway_signer.approval import AUTH_ID, Approval
from ce_gateway_signer.settings import SignerSettings
from ce_gateway_tickets.settings import require_chain

if TYPE_CHECKING:
    from ce_gateway.demo import Scene
    from ce_gateway.gateway import Config, Gateway

__all__ = ["AUTH_ID", "Approval", "SignerSettings"]


@hookimpl
def declare_hooks() -> object:
    return hookspecs


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"signer": SignerSettings}


@hookimpl
def declare_demo() -> list["Scene"]:
    from ce_gateway_signer.demo import paid_call, paid_stream

    return [paid_call, paid_stream]


@hookimpl
def check_settings(config: "Config") -> None:
    if (settings := config.section(SignerSettings)) is None:
        return
    chain = require_chain(config, "signer")
    if not settings.keystore_file and not config.has_hook("sign_ticket"):
        settings.check_key(chain, "signer")
    for ceiling in ("max_hourly_price", "max_fixed_price"):
        if getattr(settings, ceiling) is None and not chain.is_dev:
            raise ConfigError(f'signer.{ceiling}: is required; give it in USD, such as "1"')
    guarded = settings.auth_webhook or config.has_hook("authorize_signing")
    if config.is_public(settings) and not (guarded or settings.allow_unauthorized):
        raise ConfigError(
            "signer: other machines can reach it, and any caller could spend its deposit; set "
            "auth_webhook_file, load an authorize_signing plugin, or set allow_unauthorized = true"
        )
    # Last, since opening it takes a second.
    if settings.keystore_file:
        settings.check_key(chain, "signer")


@hookimpl
async def startup(gateway: "Gateway") -> None:
    if settings := gateway.config.section(SignerSettings):
        from ce_gateway_signer.api import serve

        await serve(gateway, settings)
