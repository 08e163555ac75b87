"""Runs a command in this process."""

from click.testing import CliRunner

from ce_gateway import ConfigError


def run(command, *arguments, typed=None):
    """The exit status and the output, as `ce-gateway` would give them."""
    result = CliRunner().invoke(command, list(map(str, arguments)), input=typed)
    if isinstance(result.exception, ConfigError):
        return 2, str(result.exception)
    assert isinstance(result.exception, SystemExit | None), result.exc_info
    return result.exit_code, result.output
