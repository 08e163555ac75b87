"""Backup and restore. A plugin's `restoring` hook gets the `Restore`."""

from ce_gateway.backup.draft import Restore, counted

__all__ = ["Restore", "counted"]
