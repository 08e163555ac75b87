"""Usage: x402_client.py KEY URL JSON. Posts with the official client, and prints the status."""

import asyncio
import json
import sys

from eth_account import Account
from x402 import x402Client
from x402.http.clients import x402HttpxClient
from x402.mechanisms.evm import EthAccountSigner
from x402.mechanisms.evm.exact.register import register_exact_evm_client


async def main(key, url, body):
    client = register_exact_evm_client(x402Client(), EthAccountSigner(Account.from_key(key)))
    async with x402HttpxClient(client, timeout=60) as http:
        print((await http.post(url, json=json.loads(body))).status_code)


asyncio.run(main(*sys.argv[1:]))
