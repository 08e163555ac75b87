"""The admin API as an operator uses it."""


class Operator:
    def __init__(self, http, url, data_dir):
        self.http, self.url = http, url
        self.headers = {"Authorization": f"Bearer {(data_dir / 'admin.token').read_text().strip()}"}

    @classmethod
    def of(cls, gateway, http):
        return cls(http, gateway.urls["admin"], gateway.config.core.data_dir)

    def send(self, method, path, **options):
        return self.http.request(method, f"{self.url}/api/{path}", headers=self.headers, **options)

    async def ask(self, method, path, status=200, **options):
        response = await self.send(method, path, **options)
        assert response.status == status, await response.text()
        return await response.json()

    async def get(self, path, **query):
        return await self.ask("GET", path, params=query)

    async def flows(self, **query):
        return (await self.get("flows", **query))["flows"]

    async def customer(self, name="ada"):
        """Its id, and the headers that it pays with."""
        made = await self.ask("POST", "customers", json={"name": name, "credit_usd": "10"})
        return made["id"], {"Authorization": f"Bearer {made['key']}"}
