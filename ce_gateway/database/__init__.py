"""SQLite and group commit, for a plugin that keeps a file of its own."""

from ce_gateway.database.group_commit import Groups, Outcome, deliver
from ce_gateway.database.sqlite import Database

__all__ = ["Database", "Groups", "Outcome", "deliver"]
