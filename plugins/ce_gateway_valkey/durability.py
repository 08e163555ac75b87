"""What a server's own settings say about losing writes. No I/O."""

import re
from collections.abc import Mapping
from typing import Any

Shown = Mapping[str, Any]


def evicts(shown: Shown) -> bool:
    return bool(shown.get("maxmemory") and shown.get("maxmemory_policy", "").startswith("allkeys"))


def loss_risk(shown: Shown) -> str | None:
    if evicts(shown):
        return 'it may evict balances and replay guards; set its maxmemory-policy to "noeviction"'
    has_no_log = shown.get("aof_enabled") == 0 or shown.get("appendonly") == "no"
    skips_syncs = shown.get("no-appendfsync-on-rewrite") == "yes"
    if has_no_log or skips_syncs or shown.get("appendfsync", "always") != "always":
        return (
            "it does not sync each write, so after a crash it may take spent payments again; give "
            'it "appendonly yes", "appendfsync always" and "no-appendfsync-on-rewrite no", '
            "or set cluster.allow_lost_payments = true"
        )
    return None


def has_standby(shown: Shown) -> bool:
    """One that is still copying the data could not take over."""
    standbys = (each for name, each in shown.items() if re.fullmatch(r"slave\d+", name))
    return any(each["state"] == "online" for each in standbys)
