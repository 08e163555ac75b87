"""Usage: jobs.py LINK GATEWAY FOLDER. Does an operator's jobs, and saves each screen's picture."""

import json
import sys
from pathlib import Path

from chromium import new_page
from playwright.sync_api import expect

link, gateway, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
NAME = "<img src=x onerror=alert(1)>"
SCREENS = ("Overview", "Flows", "Earnings", "Customers", "Runners", "Plugins")
expect.set_options(timeout=30_000)


def go(screen):
    page.get_by_role("navigation", name="Screens").get_by_role("link", name=screen).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(screen)


def press(name):
    page.get_by_role("main").get_by_role("button", name=name, exact=True).first.click()


def agree(verb):
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()


def see(text):
    expect(page.get_by_text(text).first).to_be_visible()


def call(path="/v1/images"):
    return page.request.post(gateway + path, headers={"Authorization": f"Bearer {key}"})


with new_page(permissions=["clipboard-read", "clipboard-write"]) as page:
    faults = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.goto(link.partition("#")[0])
    see("ce-gateway console")
    page.goto(link)
    see("Nothing earned yet")
    assert "pass" not in page.url

    go("Customers")
    see("No customers yet")
    page.get_by_role("button", name="Add customer").press("Enter")
    page.keyboard.type(NAME)
    for stroke in ("Tab", "5", "Enter"):
        page.keyboard.press(stroke)
    agree("Copy")
    see("Copied")
    key = page.evaluate("navigator.clipboard.readText()")
    page.get_by_label("I have saved this key").check()
    agree("Done")
    request_id = call().headers["x-request-id"]
    page.get_by_role("link", name=NAME).click()
    see("$4.98")
    press("Credit")
    page.get_by_label("Amount in USD").fill("ten")
    agree("Add credit")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Amount in USD")
    page.get_by_label("Amount in USD").fill("10")
    agree("Add credit")
    see("$14.98")
    press("Change limits")
    page.get_by_label("Requests a minute").fill("600")
    agree("Save")
    see("600")
    press("Change name or terms")
    page.get_by_label("Credit limit in USD").fill("20")
    agree("Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    customer = page.url

    go("Earnings")
    page.get_by_role("link", name="By payer").click()
    see(NAME)
    with page.expect_download() as download:
        press("Charges as CSV")
    assert request_id in Path(download.value.path()).read_text()

    go("Flows")
    page.get_by_role("searchbox").fill(request_id)
    page.reload()
    page.get_by_role("link", name="POST /v1/images").click()
    see("$0.02")
    page.screenshot(path=folder / "flow.png")
    press("Block payer")
    agree("Block")
    see("Blocked")
    go("Blocks")
    assert call().status == 403
    press("Lift")
    agree("Lift")
    expect(page.get_by_role("button", name="Lift")).to_have_count(0)
    go("Flows")
    see("/v1/images")
    press("Pause")
    call("/while-paused")
    page.wait_for_timeout(2000)
    expect(page.get_by_text("/while-paused")).to_have_count(0)
    press("Resume")
    see("/while-paused")
    page.get_by_label("State", exact=True).select_option("open")
    page.get_by_role("link", name="/events").first.click()
    press("Cut")
    agree("Cut")
    see("operator_cut")

    go("Sessions")
    press("Stop")
    agree("Stop")
    see("No session is open")
    go("Runners")
    press("Drain")
    agree("Drain")
    see("draining")
    assert call().status == 503
    press("Resume")
    agree("Resume")
    expect(page.get_by_text("draining")).to_have_count(0)

    go("Plugins")
    press("Reload")
    agree("Reload")
    see("Applied")

    page.context.set_offline(True)
    see("The connection to the gateway is lost")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_be_hidden()

    for look, width in (("light", 1280), ("dark", 375)):
        page.emulate_media(color_scheme=look)
        page.set_viewport_size({"width": width, "height": 720})
        for screen in SCREENS:
            go(screen)
            expect(page.get_by_text("Loading…")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, screen
            page.screenshot(path=folder / f"{screen}-{look}.png")

    page.goto(customer)
    press("Revoke")
    agree("Revoke")
    see("revoked")
    assert call().status == 401
    print(json.dumps(faults))
