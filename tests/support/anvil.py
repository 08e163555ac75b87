"""A real Ethereum node on loopback, with the stand-in contracts deployed."""

import asyncio
import hashlib
import os
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from ce_gateway_tickets.chain.rpc import calldata, to_hex
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key, keccak
from tests.support.programs import ROOT, TOOLS, free_port, need
from tests.support.waiting import eventually

SOURCE = ROOT / "tests" / "tickets" / "StandIn.sol"
ETH = 10**18
#: So low that the smallest winners of any test are worth their gas.
BASE_FEE = 1000
#: [chain] settings under which a gateway reads its node only when a test tells it to.
BY_HAND = {"poll_interval": "1h", "max_head_age": "2h"}


def bytecode():
    """Compiled with the pinned solc, once for each version of the source."""
    built = TOOLS / f"stand-in-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.bin"
    if not built.exists():
        command = [need("solcjs"), "--bin", "--optimize", SOURCE.name]
        with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
            subprocess.run([*command, "-o", folder], cwd=SOURCE.parent, check=True)
            os.replace(Path(folder) / "StandIn_sol_Controller.bin", built)
    return f"0x{built.read_text()}"


@asynccontextmanager
async def running_anvil(chain_id=31337):
    """Each transaction is mined at once, and is final two blocks later. See `mine`."""
    program, code, port = need("anvil"), await asyncio.to_thread(bytecode), free_port()
    process = await asyncio.create_subprocess_exec(
        *(program, "--quiet", "--host", "127.0.0.1", "--port", str(port), "--accounts", "1"),
        *("--slots-in-an-epoch", "1", "--chain-id", str(chain_id)),
        *("--base-fee", str(BASE_FEE), "--disable-min-priority-fee"),
    )
    try:
        async with aiohttp.ClientSession() as http:
            anvil = Anvil(process, f"http://127.0.0.1:{port}", chain_id, http)
            await anvil.deploy(code)
            yield anvil
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class Anvil:
    def __init__(self, process, url, chain_id, http):
        self.process = process
        self.url = url
        self.chain_id = chain_id
        self.contracts = {}
        self._http = http

    async def deploy(self, code):
        async def accounts():
            with suppress(aiohttp.ClientError):
                return await self.rpc("eth_accounts")

        (self._owner,) = await eventually(accounts, within=60)
        controller = (await self.transact({"data": code}))["contractAddress"]
        self.contracts["Controller"] = controller
        for name in ("TicketBroker", "RoundsManager", "BondingManager", "Feed"):
            found = await self.read("Controller", "getContract(bytes32)", keccak(name.encode()))
            self.contracts[name] = to_hex(found.to_bytes(20))
        await self.rpc("anvil_setBalance", self.contracts["TicketBroker"], hex(10**9 * ETH))

    def section(self, **settings):
        """[chain], without `rpc_url`: a process takes that from `env`."""
        return {
            "network": "custom",
            "chain_id": self.chain_id,
            "controller": self.contracts["Controller"],
            "eth_usd_feed": self.contracts["Feed"],
            "poll_interval": "200ms",
            **settings,
        }

    @property
    def env(self):
        return {"CE_GATEWAY_CHAIN__RPC_URL": self.url}

    async def account(self, keystore_file=None):
        """A new key with gas money, a deposit and a reserve. Its keystore has no password."""
        key = Key.generate()
        await self.rpc("anvil_setBalance", to_hex(key.address), hex(1000 * ETH))
        await self.set_funds(key.address, 1000 * ETH, 1000 * ETH)
        if keystore_file is not None:
            write_keystore(keystore_file, key, "", light=True)
        return key

    async def set_funds(self, address, deposit, reserve):
        signature = "setFunds(address,uint256,uint256)"
        await self.send("TicketBroker", signature, address, deposit, reserve)

    async def set_feed(self, round_id, answer, updated_at, answered_in):
        signature = "setRound(uint80,int256,uint256,uint80)"
        await self.send("Feed", signature, round_id, answer, updated_at, answered_in)

    async def mine(self, blocks=1):
        await self.rpc("anvil_mine", hex(blocks), "0x0")

    async def next_round(self, count=1, initialize=True):
        await self.send("RoundsManager", "setRoundsAhead(uint256)", count)
        if initialize:
            await self.send("RoundsManager", "initializeRound()")

    async def fees(self, address):
        """All that redemptions have paid this recipient."""
        return await self.read("BondingManager", "pendingFees(address,uint256)", address, 0)

    async def sent_by(self, address):
        return int(await self.rpc("eth_getTransactionCount", to_hex(address), "latest"), 16)

    async def read(self, contract, signature, *arguments):
        call = self._call(contract, signature, arguments)
        return int(await self.rpc("eth_call", call, "latest"), 16)

    async def send(self, contract, signature, *arguments):
        await self.transact(self._call(contract, signature, arguments))

    async def rpc(self, method, *params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = await (await self._http.post(self.url, json=request)).json()
        assert "error" not in reply, reply
        return reply["result"]

    def _call(self, contract, signature, arguments):
        return {"to": self.contracts[contract], "data": to_hex(calldata(signature, *arguments))}

    async def transact(self, fields):
        fees = {"maxFeePerGas": hex(10**13), "maxPriorityFeePerGas": "0x0"}
        sent = await self.rpc("eth_sendTransaction", {"from": self._owner, **fees, **fields})
        receipt = await eventually(lambda: self.rpc("eth_getTransactionReceipt", sent))
        assert receipt["status"] == "0x1"
        return receipt
