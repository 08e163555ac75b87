"""A gateway with `[certificates]`, as its buyers and its operator see it."""

import asyncio
from contextlib import suppress
from datetime import datetime
from time import time

from tests.support.waiting import eventually

NAME = "gpu.test"


class Seller:
    def __init__(self, gateway, pebble, http):
        self.gateway, self._pebble, self._http = gateway, pebble, http

    async def certificate(self, role="orchestrator", name=NAME):
        """What a client that trusts only Pebble's root accepts, or None."""
        with suppress(OSError):
            _, writer = await asyncio.open_connection(
                *self.gateway.addresses[role], ssl=self._pebble.trust, server_hostname=name
            )
            der = writer.get_extra_info("ssl_object").getpeercert(True)
            writer.close()
            return der

    async def new_certificate(self, old=None, **where):
        async def is_new():
            return (found := await self.certificate(**where)) != old and found

        return await eventually(is_new, within=30)

    async def get(self, path):
        url = self.gateway.urls["orchestrator"] + path
        return await self._http.get(url, ssl=self._pebble.trust, server_hostname=NAME)

    async def admin(self, path):
        token = (self.gateway.data_dir / "admin.token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}
        return await self._http.get(self.gateway.urls["admin"] + path, headers=headers)

    async def concerns(self):
        listed = (await (await self.admin("/api/attention")).json())["attention"]
        return [each for each in listed if each["kind"] == "certificate"]

    async def status(self):
        return (await (await self.admin("/status")).json())["certificate"]

    async def minutes_to_wait(self):
        next_order = datetime.fromisoformat((await self.status())["next_order"])
        return round((next_order.timestamp() - time()) / 60)

    async def reload(self):
        assert not (await self.gateway.reload()).error

    async def stop(self):
        await self.gateway.__aexit__()
