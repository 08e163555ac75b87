"""Pebble, a real ACME authority, on loopback. Its DNS gives 127.0.0.1 for every name."""

import asyncio
import json
import os
import ssl
from contextlib import suppress

import aiohttp
import trustme

from tests.support.programs import free_port, need
from tests.support.waiting import eventually

NINETY_DAYS = 90 * 86400


class Pebble:
    """It looks for answers to its challenges on `http_port`."""

    def __init__(self, folder, http):
        folder.mkdir()
        self._folder, self._http, self._processes = folder, http, []
        self.http_port, self._port, self._management_port = free_port(), free_port(), free_port()
        self.directory_url = f"https://127.0.0.1:{self._port}/dir"
        #: The root of its own HTTPS, and the root of what it issues.
        self.ca_file, self.root_file = folder / "ca.pem", folder / "root.pem"
        ca = trustme.CA()
        ca.cert_pem.write_to_path(self.ca_file)
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
        self._tls = ssl.create_default_context(cafile=self.ca_file)

    def section(self, *names, **settings):
        return {
            "names": list(names),
            "agree_to_terms": True,
            "directory_url": self.directory_url,
            "ca_file": str(self.ca_file),
            "listen": f"127.0.0.1:{self.http_port}",
            "listeners": ["orchestrator"],
            **settings,
        }

    @property
    def orders(self):
        return (self._folder / "log").read_text().count("Added order")

    async def start(self, reuse=0, **lifetimes):
        """`reuse` is the percentage of proofs that count again. `lifetimes` are by profile."""
        pebble, resolver = need("pebble"), need("pebble-challtestsrv")
        dns, own = f"127.0.0.1:{free_port()}", str(self._folder / "own.pem")
        settings = {
            "listenAddress": f"127.0.0.1:{self._port}",
            "managementListenAddress": f"127.0.0.1:{self._management_port}",
            "certificate": own,
            "privateKey": own,
            "httpPort": self.http_port,
            "tlsPort": free_port(),
            "retryAfter": {"authz": 1, "order": 1},
            "profiles": {
                name: {"description": name, "validityPeriod": seconds}
                for name, seconds in (lifetimes or {"default": NINETY_DAYS}).items()
            },
        }
        (file := self._folder / "pebble.json").write_text(json.dumps({"pebble": settings}))
        unused = (f"-{flag}=" for flag in ("defaultIPv6", "http01", "https01", "tlsalpn01", "doh"))
        management = f"127.0.0.1:{free_port()}"
        await self._run(resolver, "-dnsserver", dns, "-management", management, *unused)
        await eventually(lambda: _accepts(dns))
        switches = {"VA_NOSLEEP": 1, "WFE_NONCEREJECT": 0, "AUTHZREUSE": reuse}
        env = {f"PEBBLE_{name}": str(value) for name, value in switches.items()}
        await self._run(pebble, "-config", file, "-dnsserver", dns, env=env)

        async def root():
            with suppress(aiohttp.ClientConnectionError):
                (await self._http.get(self.directory_url, ssl=self._tls)).release()
                return await (await self._manage("GET", "/roots/0")).text()

        self.root_file.write_text(await eventually(root, within=30))
        self.trust = ssl.create_default_context(cafile=self.root_file)
        return self

    async def advise_renewal(self, der):
        window = {"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"}
        advice = json.dumps({"suggestedWindow": window})
        body = {"Certificate": ssl.DER_cert_to_PEM_cert(der), "ARIResponse": advice}
        assert (await self._manage("POST", "/set-renewal-info/", json=body)).status == 200

    async def kill(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _manage(self, method, path, **options):
        url = f"https://127.0.0.1:{self._management_port}{path}"
        return await self._http.request(method, url, ssl=self._tls, **options)

    async def _run(self, *command, env=None):
        with (self._folder / "log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *command, stdout=log, stderr=log, env=os.environ | (env or {})
            )
        self._processes.append(process)


async def _accepts(address):
    with suppress(OSError):
        _, writer = await asyncio.open_connection(*address.split(":"))
        writer.close()
        return True
