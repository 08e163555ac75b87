"""`ce-gateway test-notice`."""

import click

from ce_gateway import ConfigError
from ce_gateway.commands import config_flags, read_config
from ce_gateway_notify.settings import NotifySettings


@click.command("test-notice")
@config_flags
def test_notice() -> None:
    """Send a notice to each URL of [notify]. Says which of them took it."""
    if (settings := read_config().section(NotifySettings)) is None:
        raise ConfigError(
            "there is nowhere to send it; give --config FILE, with a [notify] section"
        )
    from ce_gateway_notify.channels import channels_of
    from ce_gateway_notify.notices import trial

    faults = []
    for channel in channels_of(settings):
        faults.append(fault := channel.send(trial()))
        click.echo(f"{channel.name}: {fault or 'sent'}")
    if any(faults):
        raise SystemExit(1)
