"""Usage: client.py KEY URL... Posts to each with the official client, and prints the answers."""

import asyncio
import json
import sys

from eth_account import Account
from x402 import x402Client
from x402.http.clients import x402HttpxClient
from x402.mechanisms.evm import EthAccountSigner
from x402.mechanisms.evm.exact.register import register_exact_evm_client


async def main(key, *urls):
    client = register_exact_evm_client(x402Client(), EthAccountSigner(Account.from_key(key)))
    async with x402HttpxClient(client, timeout=60) as http:
        for url in urls:
            response = await http.post(url, content="hello")
            receipt = response.headers.get("PAYMENT-RESPONSE")
            print(json.dumps([response.status_code, receipt, response.text]))


asyncio.run(main(*sys.argv[1:]))
