"""The official clients, facilitator and middleware, with a token on anvil."""

import asyncio
import hashlib
import itertools
import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from ce_gateway.testing import serving
from ce_gateway_tickets.chain.rpc import calldata, to_hex
from ce_gateway_x402.selling.chain import MARGIN
from tests.support.admin import Operator
from tests.support.anvil import Anvil
from tests.support.backups import back_up, restore, same_place
from tests.support.books import charges, settled_books
from tests.support.orchestrator import metric
from tests.support.programs import TOOLS, free_port, need
from tests.support.waiting import eventually
from tests.x402.parties import PAY_TO, PRICE, USDC, Payer, answering, decoded, hanging_up, refusal

HERE, INSTALLED = Path(__file__).parent / "official", TOOLS / "x402"
pytestmark = pytest.mark.timeout(240)


def python():
    return need("python", INSTALLED / "python" / "bin", only_there=True)


def token_code():
    """The runtime code, which is what follows the compiler's own deploying stub."""
    digest = hashlib.sha256((HERE / "Dollar.sol").read_bytes()).hexdigest()[:16]
    if not (built := INSTALLED / f"dollar-{digest}.bin").exists():
        with tempfile.TemporaryDirectory(dir=INSTALLED) as folder:
            command = [need("solcjs"), "--bin", "--optimize", "Dollar.sol", "-o", folder]
            subprocess.run(command, cwd=HERE, check=True)
            os.replace(Path(folder) / "Dollar_sol_Dollar.bin", built)
    return f"0x{built.read_text().partition('f3fe')[2]}"


@pytest.fixture(scope="module")
def servers():
    """Starts them at first use, so that each test can skip by itself."""
    started = SimpleNamespace(rpc_url=None)

    def run(*command):
        process = stack.enter_context(subprocess.Popen(list(map(str, command))))
        stack.callback(process.kill)

    def start():
        anvil, interpreter, _ = need("anvil"), python(), need("solcjs")
        if started.rpc_url is None:
            ports, started.sender, started.code = (free_port(), free_port()), Payer(), token_code()
            started.rpc_url, started.url = (f"http://127.0.0.1:{port}" for port in ports)
            run(anvil, "--quiet", "--host", "127.0.0.1", "--port", ports[0], "--chain-id", 84532)
            key = started.sender.account.key.to_0x_hex()
            run(interpreter, HERE / "servers.py", ports[1], started.rpc_url, key, PAY_TO)
        return started

    with ExitStack() as stack:
        yield start


@pytest.fixture
async def chain(servers, http, payer):
    """`payer` has a dollar. `received()` is what PAY_TO has got in this test."""
    started = servers()
    chain = Anvil(None, started.rpc_url, 84532, http)
    chain.facilitator_url, chain.contracts["USDC"], chain.http = started.url, USDC, http

    async def is_up():
        with suppress(aiohttp.ClientError):
            await chain.rpc("eth_chainId")
            return (await http.get(f"{started.url}/supported")).ok

    await eventually(is_up, within=120)
    await chain.rpc("anvil_setCode", USDC, started.code)
    await chain.rpc("anvil_setBalance", started.sender.address, hex(10**20))
    mint = to_hex(calldata("mint(address,uint256)", bytes.fromhex(payer.address[2:]), 10**6))
    sender = (await chain.rpc("eth_accounts"))[0]
    sent = await chain.rpc("eth_sendTransaction", {"from": sender, "to": USDC, "data": mint})
    await eventually(lambda: chain.rpc("eth_getTransactionReceipt", sent))

    async def received(before=0):
        return await chain.read("USDC", "balanceOf(address)", bytes.fromhex(PAY_TO[2:])) - before

    before = await received()
    chain.received = lambda: received(before)
    return chain


async def pay_with(client, payer, *urls):
    if client == "x402":
        command = [python(), HERE / "client.py"]
    else:
        command = [need("node", INSTALLED / "node", only_there=True), HERE / "client.cjs", client]
    process = await asyncio.create_subprocess_exec(
        *command,
        *(payer.account.key.to_0x_hex(), *urls),
        stdout=subprocess.PIPE,
        env=os.environ | {"NODE_PATH": str(INSTALLED / "node" / "node_modules")},
    )
    try:
        return [json.loads(line) for line in (await process.communicate())[0].splitlines()]
    finally:
        with suppress(ProcessLookupError):
            process.kill()


@pytest.mark.parametrize("client", ["x402", "@x402/fetch", "x402-fetch"])
async def test_a_stock_client_pays_and_the_tokens_arrive(chain, seller, payer, client):
    others = {"customers": {}, "chain": {"network": "dev"}, "tickets": {}}
    gateway = await seller(sections=others, facilitator_url=chain.facilitator_url)
    dev = await seller(sections={"x402": {"network": "dev"}})
    paths = "/work", "/fail", "/events?data=a", "/_ce/top-up?usd=0.05"
    answers = await pay_with(client, payer, *(gateway.url + path for path in paths), dev.url)
    assert [status for status, _, _ in answers] == [200, 500, 200, 200, 200], answers
    work, _, events, top_up, _ = (text for _, _, text in answers)
    assert (json.loads(work)["body"], events) == ("hello", "data: a\n\n")
    assert json.loads(top_up)["balance_usd"] == "0.05"
    assert await chain.received() == 2 * PRICE + 50_000
    await settled_books(gateway)
    transaction = decoded(answers[0][1])["transaction"]
    assert (await charges(gateway.store))[0]["reference"] == transaction
    assert (await chain.rpc("eth_getTransactionReceipt", transaction))["status"] == "0x1"


@pytest.mark.parametrize("client", ["x402", "@x402/fetch", "x402-fetch"])
async def test_a_stock_client_recovers_a_key_that_it_never_read(chain, seller, payer, client):
    gateway = await seller(sections={"customers": {}}, facilitator_url=chain.facilitator_url)
    url = f"{gateway.url}/_ce/top-up?usd="
    _, (_, _, text) = await pay_with(client, payer, f"{url}0.05", f"{url}0.01&recover=true")
    balance = await chain.http.get(
        f"{gateway.url}/_ce/balance", headers={"X-Api-Key": json.loads(text)["key"]}
    )
    assert ((await balance.json())["balance_usd"], await chain.received()) == ("0.06", 60_000)


async def test_the_facilitators_refusals_are_named(chain, seller, app, payer, http):
    gateway = await seller(facilitator_url=chain.facilitator_url)
    forged = Payer().headers(**{"from": payer.address})
    for headers, reason in (Payer().headers(), "insufficient_funds"), (forged, "bad_signature"):
        response = await http.get(gateway.url, headers=headers)
        assert (response.status, response.headers["Gateway-Refusal"]) == (402, reason)
    assert app.requests == []


async def test_a_facilitator_that_is_out_of_gas_bars_nobody(
    chain, servers, seller, payer, http, no_pause
):
    gateway = await seller(facilitator_url=chain.facilitator_url, failures_to_bar=1)
    headers, sender = payer.headers(), servers().sender.address
    sent = int(await chain.rpc("eth_getTransactionCount", sender, "latest"), 16)
    await chain.rpc("anvil_setBalance", sender, "0x0")
    refused = await http.get(gateway.url, headers=headers)
    await chain.rpc("anvil_setBalance", sender, hex(10**20))
    # The facilitator counts its transactions by itself, also the one that it could not send.
    await chain.rpc("anvil_setNonce", sender, hex(sent + 1))
    assert refused.headers["Gateway-Refusal"] == "facilitator_down"
    assert (await http.get(gateway.url, headers=headers)).status == 200
    assert await chain.received() == PRICE


async def test_the_wallet_pays_the_official_middleware_and_a_sidecar(chain, seller, buyer, http):
    proxy = await buyer(f"{chain.facilitator_url}/shop")
    assert (await http.get(f"{proxy.url}/work?status=500")).status == 500
    for _ in range(2):
        assert await (await http.get(f"{proxy.url}/work")).json() == {"sold": True}
    assert await chain.received() == proxy.budget.spent == 2 * PRICE
    proxy = await buyer((await seller(facilitator_url=chain.facilitator_url)).url)
    assert ((await http.get(proxy.url)).status, await chain.received()) == (200, 3 * PRICE)


async def test_a_settlement_that_outlives_the_gateway_is_found_on_the_chain(
    chain, spawn, selling, facilitator, payer, http
):
    async def settles_and_kills(request):
        answer = await http.post(f"{chain.facilitator_url}/settle", json=await request.json())
        facilitator.transactions.append((await answer.json())["transaction"])
        await process.kill()
        return web.Response()

    facilitator.settle = settles_and_kills
    process = await spawn(selling(), env={"CE_GATEWAY_X402__RPC_URL": chain.url})
    with pytest.raises(aiohttp.ClientError):
        await http.post(process.urls["orchestrator"], headers=payer.headers())
    await process.kill()
    await process.start()
    operator = Operator(http, process.urls["admin"], process.folder / "data")

    async def receipts():
        return (await operator.get("charges", kind="receipt"))["charges"]

    assert [each["reference"] for each in await eventually(receipts)] == facilitator.transactions
    assert (await http.get(process.urls["orchestrator"], headers=payer.headers())).status == 200
    assert (await chain.received(), len(facilitator.asked["settle"])) == (PRICE, 1)


async def test_the_chain_credits_only_money_that_came_to_us(
    chain, seller, facilitator, with_node, payer, http, stack
):
    async def settles(request, proof=None):
        body = await request.json()
        if proof:
            body["paymentPayload"]["payload"] = proof["payload"]
            body["paymentPayload"]["accepted"]["payTo"] = payer.address
            body["paymentRequirements"]["payTo"] = payer.address
        answer = await http.post(f"{chain.facilitator_url}/settle", json=body)
        assert (await answer.json())["success"]
        return await hanging_up(request)

    async def spends_the_nonce_elsewhere(request):
        nonce = (await request.json())["paymentPayload"]["payload"]["authorization"]["nonce"]
        return await settles(request, payer.proof(to=payer.address, nonce=nonce))

    async def unknown():
        return len((await Operator.of(gateway, http).get("x402/unknown"))["unknown"])

    gateway = await seller(**with_node(chain.url))
    for facilitator.settle in (answering(502), spends_the_nonce_elsewhere, settles):
        assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    await eventually(lambda: charges(gateway.store, "receipt"))
    await eventually(lambda: has(unknown, 1))

    # The first could still be settled, until it has expired by the chain's clock.
    stack.push_async_callback(chain.rpc, "evm_revert", await chain.rpc("evm_snapshot"))
    await chain.rpc("evm_mine", int(time.time()) + 300 + MARGIN + 5)
    await eventually(lambda: has(unknown, 0))
    (balance,) = (await settled_books(gateway)).values()
    assert balance.available == await chain.received() == PRICE


@pytest.fixture
def with_node(tmp_path):
    def with_node(url):
        (tmp_path / "rpc").write_text(url)
        return {"rpc_url_file": str(tmp_path / "rpc")}

    return with_node


@pytest.fixture
def official(chain, http):
    """Passes a request on to the official facilitator."""

    async def official(request):
        url = f"{chain.facilitator_url}/{request.match_info['route']}"
        return web.json_response(await (await http.post(url, json=await request.json())).json())

    return official


@pytest.mark.parametrize("client", ["x402", "@x402/fetch", "x402-fetch"])
async def test_a_failure_whose_transfer_is_mined_pays_for_a_stock_clients_next_call(
    chain, seller, facilitator, official, with_node, payer, client
):
    async def settles_and_denies_it(request):
        receipt = json.loads((await official(request)).body)
        return web.json_response(receipt | {"success": False, "errorReason": "transaction_failed"})

    facilitator.verify, facilitator.settle = official, settles_and_denies_it
    # The call costs all that the wallet has.
    gateway = await seller("0.1", failures_to_bar=1, **with_node(chain.url))
    await empty_wallet(chain, payer, leaving=100_000)
    assert [status for status, _, _ in await pay_with(client, payer, gateway.url)] == [503]
    await eventually(lambda: charges(gateway.store, "receipt"))
    answers = await pay_with(client, payer, gateway.url, gateway.url)
    assert [status for status, _, _ in answers] == [200, 402]
    (balance,) = (await settled_books(gateway)).values()
    assert balance.charged == await chain.received() == 100_000


async def transfer(chain, payer, **changes):
    """The payer sends a transfer by itself, through the official facilitator."""
    proof = payer.proof(**changes)
    signed = proof["payload"]["authorization"]
    offer = proof["accepted"] | {"amount": signed["value"], "payTo": signed["to"]}
    offer |= {"maxTimeoutSeconds": 300, "extra": {"name": "USDC", "version": "2"}}
    body = {"paymentPayload": proof | {"accepted": offer}, "paymentRequirements": offer}
    answer = await chain.http.post(
        f"{chain.facilitator_url}/settle", json=body | {"x402Version": 2}
    )
    assert (await answer.json())["success"]


async def empty_wallet(chain, payer, leaving=0):
    await transfer(chain, payer, to=Payer().address, value=10**6 - leaving)


async def test_a_cent_that_is_promised_to_many_calls_leaves_nothing_unknown(
    chain, seller, app, payer, http
):
    async def works(request):
        await together.wait()
        await in_turn.acquire()
        return web.Response()

    async def call():
        answer = await http.get(gateway.url, headers=payer.headers())
        in_turn.release()
        return refusal(answer)

    app.handlers["/"], together, in_turn = works, asyncio.Barrier(4), asyncio.Lock()
    gateway = await seller(facilitator_url=chain.facilitator_url)
    await empty_wallet(chain, payer, leaving=PRICE)
    answers = await asyncio.gather(*(call() for _ in range(4)))
    assert sorted(answers) == [(200, None)] + [(402, "settlement_refused")] * 3
    assert (await Operator.of(gateway, http).get("x402/unknown"))["unknown"] == []
    assert await metric(http, gateway.urls["admin"], "x402_bars_total") == 1


async def test_a_payer_who_spends_its_nonce_elsewhere_while_the_app_works_is_barred(
    chain, seller, app, with_node, payer, http
):
    async def works(request):
        await transfer(chain, payer, to=payer.address, nonce=nonce)
        return web.Response()

    app.handlers["/"], nonce = works, "0x" + "22" * 32
    settings = {"facilitator_url": chain.facilitator_url, **with_node(chain.url)}
    gateway = await seller(failures_to_bar=1, **settings)
    answer = await http.get(gateway.url, headers=payer.headers(nonce=nonce))
    assert refusal(answer) == (503, "collection_unknown")
    await eventually(lambda: metric(http, gateway.urls["admin"], "x402_bars_total"))
    assert (await charges(gateway.store, "receipt"), await chain.received()) == ([], 0)


@pytest.mark.parametrize(("allowed", "seconds_early"), [(10, 0), (5, 0), (10, 200)])
async def test_a_node_that_searches_few_blocks_and_limits_its_rate_still_finds_the_money(
    chain, seller, facilitator, official, with_node, payer, http, stack, allowed, seconds_early
):
    async def free_plan(request):
        body, count = await request.json(), next(asked)
        if body["method"] == "eth_getLogs":
            (span,) = body["params"]
            if int(span["toBlock"], 16) - int(span["fromBlock"], 16) >= allowed:
                error = {"code": -32600, "message": f"up to a {allowed} block range"}
                return web.json_response({"error": error}, status=400)
            if count % 20 < 5:
                return web.Response(status=429, text="slow down")
        answer = await (await http.post(chain.url, json=body)).json()
        if body["method"] == "eth_getBlockByNumber":
            # As if the transfer had been sent that long before the gateway asked for it.
            block = answer["result"]
            block["timestamp"] = hex(int(block["timestamp"], 16) - seconds_early)
        return web.json_response(answer)

    async def settles_many_blocks_later(request):
        await chain.rpc("anvil_mine", hex(150), "0x0")
        await official(request)
        await chain.rpc("anvil_mine", "0x1", "0x0")
        return await hanging_up(request)

    node, asked = web.Application(), itertools.count()
    node.router.add_post("/", free_plan)
    facilitator.settle = settles_many_blocks_later
    gateway = await seller(**with_node(await stack.enter_async_context(serving(node))))
    assert (await http.get(gateway.url, headers=payer.headers())).status == 503
    await eventually(lambda: charges(gateway.store, "receipt"), within=60)
    (balance,) = (await settled_books(gateway)).values()
    assert balance.available == await chain.received() == PRICE


async def has(probe, value):
    return await probe() == value


async def test_stock_clients_pay_just_after_a_restore(chain, seller, payer, tmp_path):
    gateway = await seller(facilitator_url=chain.facilitator_url)
    await restore(gateway, await back_up(gateway, tmp_path / "one.backup"))
    gateway = await seller(sections=same_place(gateway), facilitator_url=chain.facilitator_url)
    for client in ("x402", "@x402/fetch", "x402-fetch"):
        assert (await pay_with(client, payer, gateway.url))[0][0] == 200
    assert await chain.received() == 3 * PRICE
