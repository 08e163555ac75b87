import csv
import logging
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from ce_gateway.payments import Entry, ledger
from ce_gateway.payments.accounts import journal
from ce_gateway_tickets.keystore import write_keystore
from ce_gateway_tickets.protocol.keys import Key
from tests.support.browser import in_browser
from tests.support.llama import MODEL
from tests.support.process import COMMAND
from tests.support.programs import free_port

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("browser")]
HERE = Path(__file__).parent
NAME = "<img src=x onerror=alert(1)>"
RATES = {"usd_per_million_input": "100", "usd_per_million_output": "400", "max_output_tokens": 12}


async def test_a_stranger_pays_by_card_calls_a_model_and_sees_the_charge_and_a_refund(
    shop, llama, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    port = free_port()
    seller = await shop(
        url=llama.url,
        sidecar={},
        llm={"models": {MODEL: RATES}},
        stripe={"mode": "dev"},
        shop={"url": f"http://shop.localhost:{port}"},
        orchestrator={"listen": f"127.0.0.1:{port}"},
        log={"access": True},
    )
    token = (seller.gateway.data_dir / "admin.token").read_text().strip()
    arguments = seller.url, seller.urls["admin"], token, sys.executable, tmp_path
    seen = await in_browser(HERE / "stranger.py", *arguments)

    cost = Fraction(int(seen["tokens"][0]) * 100 + int(seen["tokens"][1]) * 400, 10**6)
    assert (seen["faults"], Fraction(seen["cost"][1:])) == ([], cost)
    rows = csv.DictReader(seen["statement"].splitlines())
    assert [(row["kind"], Fraction(row["balance_usd"])) for row in rows] == [
        ("opening_balance", 0),
        ("credit", 10),
        ("charge", 10 - cost),
        ("debit", 6 - cost),
        ("closing_balance", 6 - cost),
    ]
    assert seen["key"][6:] not in f"{seen['urls']}{caplog.text}"
    assert (seen["by_curl"], len(await seller.charges())) == ("chat.completion", 2)


async def test_the_commands_for_a_wallet_buy_credit_for_the_new_key(shop, tmp_path):
    seller = await shop(x402={"network": "dev"})
    write_keystore(tmp_path / "wallet.json", Key.generate(), "", light=True)
    arguments = seller.url, " ".join(map(str, COMMAND)), free_port(), tmp_path
    seen = await in_browser(HERE / "wallet.py", *arguments)
    assert (seen["faults"], await seller.balance(seen["key"])) == ([], 5)


async def spend_for_weeks(seller, key):
    """Three dollars a day for 20 days, in calls of half a dollar."""
    account = await seller.json(key, "/account")
    who, usd = ("customers", account["id"]), 10**18 // 2

    def spend(tx):
        for number in range(120):
            model = ("small", "large")[number % 3 == 0]
            call = f"past-{number}", "llm", "gpu", "served", {"input_tokens": 1200 + number}
            then = journal.now_ms() - number // 6 * journal.DAY_MS
            entry = Entry(
                "charge", then, *who, usd, usd, *call, model=model, key=account["key"]["id"]
            )
            ledger.hold(tx, "hold/past", ledger.Hold(*who, usd, *call[:3]))
            ledger.charge(tx, "hold/past", entry)

    await seller.gateway.store.transact(spend)


async def test_every_screen_and_state(shop, app, tmp_path):
    def selling(path, url, price):
        return {"paths": [path], "price": price, "unit": "fixed", "runners": [{"url": url}]}

    models = {"small": RATES | {"usd_per_million_cached_input": "0.025"}, "large": RATES}
    seller = await shop(
        sidecar={"name": "llm"},
        apps={
            "images": selling("/v1/images", app.url, "0.125"),
            "asleep": selling("/asleep", f"http://127.0.0.1:{free_port()}", "1"),
        },
        llm={"models": models},
        stripe={"mode": "dev"},
        x402={"network": "dev"},
        shop={"name": NAME, "contact": "help@example.com", "terms_url": "https://example.com/t"},
    )
    key, empty_key = await seller.key("0", NAME), await seller.key("0", "nobody")
    customer = (await seller.json(key, "/account"))["id"]
    await seller.admin("POST", f"/{customer}/credit", {"usd": "66.5", "reference": NAME})
    await seller.admin("PATCH", f"/{customer}", {"discount_percent": 10})
    await spend_for_weeks(seller, key)
    seen = await in_browser(HERE / "screens.py", seller.url, key, empty_key, tmp_path)
    assert seen["faults"] == []
    assert [url for url in seen["urls"] if "sk-ce" in url or not url.startswith(seller.url)] == []
