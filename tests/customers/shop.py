"""A sidecar with `[customers]`, as its operator and its customers use it."""

from fractions import Fraction

import pytest

from tests.support.books import charges, settled_books

on_sqlite = pytest.mark.parametrize("store_sections", [{}], ids=["local"])
on_valkey = pytest.mark.parametrize("store_sections", ["valkey"], indirect=True)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Shop:
    def __init__(self, http, urls, data_dir, gateway=None):
        self.http, self.urls, self.gateway = http, urls, gateway
        self.url = urls["orchestrator"]
        self._token = (data_dir / "admin.token").read_text().strip()

    @classmethod
    async def open(cls, start, http, app_url, *plugins, sidecar=(), **sections):
        settings = {
            "sidecar": {"app": app_url, **dict(sidecar)},
            "orchestrator": {"listen": "127.0.0.1:0"},
            "customers": {},
        }
        gateway = await start(settings | sections, plugins)
        return cls(http, gateway.urls, gateway.config.core.data_dir, gateway)

    def api(self, method, path, body=None, **headers):
        url, headers = f"{self.urls['admin']}/api/{path}", bearer(self._token) | headers
        return self.http.request(method, url, json=body, headers=headers)

    async def admin(self, method, path="", body=None, **headers):
        answer = await self.api(method, f"customers{path}", body, **headers)
        return answer.status, await answer.json()

    async def json(self, key, path, method="GET", body=None, status=200):
        """A buyer's route."""
        url, headers = f"{self.url}/_ce{path}", bearer(key) if key else {}
        answer = await self.http.request(method, url, json=body, headers=headers)
        assert answer.status == status, await answer.text()
        return await answer.json()

    async def key(self, usd="1", name="ada", **limits):
        body = {"name": name, "credit_usd": usd, "limits": limits}
        status, added = await self.admin("POST", "", body)
        assert status == 200, added
        return added["key"]

    async def get(self, key, path="/work"):
        answer = await self.http.get(self.url + path, headers=bearer(key))
        await answer.read()
        return answer

    async def balance(self, key):
        return Fraction((await (await self.get(key, "/_ce/balance")).json())["balance_usd"])

    async def charges(self):
        await settled_books(self)
        return await charges(self.gateway.store)
