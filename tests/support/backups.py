"""Backup and restore of a gateway that runs in the test's own process."""

from contextlib import aclosing

from ce_gateway.backup import file
from ce_gateway.backup.restore import restoration


async def back_up(gateway, path):
    async with aclosing(gateway.store.snapshot()) as pages:
        await file.write(path, pages)
    return path


async def restore(gateway, path, after_losing_the_store=False):
    """Stops the gateway. Returns what the operator is told."""
    await gateway.__aexit__()
    if after_losing_the_store:
        for each in gateway.config.core.data_dir.glob("state.sqlite*"):
            each.unlink()
    said = []
    async with restoration(gateway.config, said.append) as work:
        await work.prepare(path)
        await work.carry_out()
    return "\n".join(said)


def same_place(gateway):
    return {"data_dir": gateway.config.core.data_dir}
