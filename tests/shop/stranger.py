"""Usage: stranger.py SELLER ADMIN TOKEN PYTHON FOLDER. PYTHON is one that has `openai`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from chromium import new_page
from playwright.sync_api import expect
from shopper import Shopper

seller, admin, token, python, folder = sys.argv[1:]

with new_page(permissions=["clipboard-read", "clipboard-write"]) as page:
    buyer = Shopper(page, Path(folder))
    page.goto(seller)
    offer = page.get_by_role("listitem").filter(has_text="smollm2")
    expect(offer).to_contain_text("Up")
    expect(offer).to_contain_text("$400 per million output tokens")
    curl = page.locator("pre").inner_text()
    buyer.press("Python")
    buyer.see("from openai import OpenAI")
    buyer.press("Copy")
    buyer.see("Copied")
    program = page.evaluate("navigator.clipboard.readText()")

    buyer.go("Get a key")
    buyer.press("Pay by card")
    buyer.press("Continue to payment")
    assert not [url for url in buyer.urls if "checkout" in url], "it paid with an unsaved key"
    key = buyer.save_key("Continue to payment")
    page.get_by_role("link", name="Cancel").click()
    buyer.see("Your new key has no credit yet")
    buyer.press("Pay by card")
    page.get_by_role("button", name="Pay $10.00").click()
    buyer.see("Your payment has arrived")
    buyer.see("$10.00")
    buyer.picture("paid")

    program += (
        "\nprint(answer._request_id, answer.usage.prompt_tokens, answer.usage.completion_tokens)"
    )
    env = {"PATH": os.environ["PATH"], "API_KEY": key}
    said = subprocess.check_output([python, "-c", program], env=env, text=True)
    request_id, *tokens = said.splitlines()[-1].split()
    buyer.go("Charges")
    page.get_by_role("searchbox").fill(request_id)
    row = page.get_by_role("row").filter(has_text=request_id)
    expect(row).to_contain_text(f"{tokens[0]} input tokens")
    expect(row).to_contain_text(f"{tokens[1]} output tokens")
    cost = row.get_by_role("cell").last.inner_text()

    signed = {"Authorization": f"Bearer {token}"}
    (payment,) = page.request.get(f"{admin}/api/stripe/payments", headers=signed).json()["payments"]
    refund = f"{admin}/api/stripe/payments/{payment['id']}/refund"
    assert page.request.post(refund, headers=signed, data={"usd": "4", "reference": "r"}).ok
    buyer.go("Statement")
    expect(page.get_by_role("row").filter(has_text="refund 1 of card")).to_contain_text("-$4.00")
    buyer.picture("refund")
    with page.expect_download() as download:
        buyer.press("Download CSV")
    statement = Path(download.value.path()).read_text()
    by_curl = json.loads(subprocess.check_output(["sh", "-c", curl], env=env))["object"]
    seen = {"by_curl": by_curl, "key": key, "tokens": tokens, "cost": cost, "statement": statement}
    print(json.dumps(seen | {"faults": buyer.faults, "urls": buyer.urls}))
