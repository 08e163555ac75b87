"""For a plugin's subcommands."""

from ce_gateway.commands.admin import admin_pass, admin_session, admin_url, ask_admin
from ce_gateway.commands.amounts import typed_amount
from ce_gateway.commands.flags import Flag, config_flags, read_config
from ce_gateway.commands.serving import run_async, serve
from ce_gateway.commands.stores import looking_on, read_store
from ce_gateway.commands.tables import Table, print_table
from ce_gateway.errors import DataDirInUse
from ce_gateway.settings.sources import forget_environment

__all__ = [
    "DataDirInUse",
    "Flag",
    "Table",
    "admin_pass",
    "admin_session",
    "admin_url",
    "ask_admin",
    "config_flags",
    "forget_environment",
    "looking_on",
    "print_table",
    "read_config",
    "read_store",
    "run_async",
    "serve",
    "typed_amount",
]
