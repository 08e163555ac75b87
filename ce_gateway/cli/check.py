"""`ce-gateway check`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from ce_gateway.apps.configured.static import static_runners
from ce_gateway.commands import config_flags, read_config
from ce_gateway.errors import ConfigError
from ce_gateway.gateway import NOTHING_TO_RUN
from ce_gateway.runtime.logs import without_secrets


@click.command()
@config_flags
def check() -> None:
    """Check the configuration, and print the settings in effect. Secrets are left out."""
    config = read_config(to_run=True)
    if not config.core.model_fields_set:
        raise click.UsageError("give --config FILE, or the flags of run")
    if not config.plugins.has_others and not config.listeners().keys() - {"admin"}:
        raise ConfigError(NOTHING_TO_RUN)
    for line in _toml(config.core.model_dump(mode="json", exclude_none=True)):
        click.echo(line)
    for runner in static_runners(config.core):
        spec = runner.spec
        click.echo(
            f'# runner "{runner.id}": {spec.app}, {spec.mode}, capacity {spec.capacity}, '
            f"{spec.price_info.price} USD ({spec.price_info.unit}), "
            f"at {without_secrets(spec.runner_url)}"
        )


def _toml(table: dict[str, Any], path: str = "") -> Iterator[str]:
    is_app = path.startswith(("sidecar.", "apps."))
    for key, value in table.items():
        if not isinstance(value, dict):
            text = json.dumps(value, ensure_ascii=False)
            yield f"{key} = {without_secrets(text) if is_app else text}"
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield f"\n[{path}{key}]"
            yield from _toml(value, f"{path}{key}.")
