"""Notices: tells the seller once when something breaks, and once when it is mended."""

import click

from ce_gateway import hookimpl
from ce_gateway.gateway import Config, Gateway
from ce_gateway.settings import Section
from ce_gateway_notify.settings import NotifySettings


@hookimpl
def declare_settings() -> dict[str, type[Section]]:
    return {"notify": NotifySettings}


@hookimpl
def declare_commands() -> list[click.Command]:
    from ce_gateway_notify.commands import test_notice

    return [test_notice]


@hookimpl
def restarts_on_reload() -> bool:
    return True


@hookimpl
def check_settings(config: Config) -> None:
    if (settings := config.section(NotifySettings)) is not None:
        from ce_gateway_notify.channels import channels_of

        channels_of(settings)


@hookimpl
async def startup(gateway: Gateway) -> None:
    if (settings := gateway.config.section(NotifySettings)) is not None:
        from ce_gateway_notify.notifier import Notifier

        await Notifier(gateway, settings).start()
