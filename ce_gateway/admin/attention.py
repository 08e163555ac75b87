"""What will not mend itself, and needs a person."""

from ce_gateway.errors import Refusal
from ce_gateway.gateway import Gateway
from ce_gateway.runtime.logs import without_secrets

#: A hook that has run so often since it last failed is taken to work again.
MENDED_AFTER = 100


async def concerns(gateway: Gateway) -> list[dict[str, object]]:
    """Each has a `kind`, a `subject`, `what` is wrong, `advice`, and maybe a `payer`."""
    found: list[dict[str, object]] = []
    for each in gateway.implementations():
        if (fault := each.last_fault) and each.calls.value - fault.at_call < MENDED_AFTER:
            what = f"{each.hook} fails: {fault.text}"
            advice = "Mend that line, and reload."
            found.append({"kind": "plugin", "subject": each.plugin, "what": what, "advice": advice})
    for plugin in gateway.hooks.needs_attention.implementations:
        try:
            found += map(dict, await plugin.call() or ())
        except Refusal as refusal:
            what = f"It is unknown what needs a person here, since {refusal.message}"
            found.append({"kind": "plugin", "subject": plugin.plugin, "what": what, "advice": ""})
    return [
        each | {"what": without_secrets(str(each["what"])), "payer": each.get("payer")}
        for each in found
    ]
