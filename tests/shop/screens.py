"""Usage: screens.py SELLER KEY EMPTY_KEY FOLDER. Saves a picture of every screen."""

import json
import sys
from pathlib import Path

from chromium import new_page
from playwright.sync_api import expect
from shopper import Shopper

seller, key, empty_key, folder = sys.argv[1:]
NAME = "<img src=x onerror=alert(1)>"


def call(key):
    return page.request.post(f"{seller}/v1/images", headers={"Authorization": f"Bearer {key}"})


def tab_to(name):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == name:
            return page.keyboard.press("Enter")
    raise AssertionError(f"the keyboard does not reach {name}")


def poll():
    with page.expect_response("**/charges?*"):
        page.evaluate("dispatchEvent(new Event('changed'))")


with new_page() as page:
    buyer = Shopper(page, Path(folder))

    # With no key.
    page.goto(f"{seller}/v1/images")
    buyer.see("$0.125 per call")
    expect(page.get_by_role("listitem").filter(has_text="asleep")).to_contain_text("Down")
    expect(page.get_by_role("banner")).to_contain_text(NAME)
    buyer.picture("prices")
    tab_to("Get a key")
    buyer.see("By wallet")
    buyer.picture("get-a-key")
    tab_to("Pay by wallet")
    buyer.picture("new-key")
    buyer.save_key("Continue")
    buyer.see("--network dev")
    buyer.picture("wallet")
    page.goto(page.url.replace("credit", "paid"))
    buyer.see("Waiting for your payment")
    buyer.picture("waiting")
    buyer.go("Sign in")
    buyer.sign_in("sk-ce-" + "0" * 48)
    buyer.see("unknown or revoked")
    buyer.picture("sign-in")

    # Empty.
    buyer.sign_in(f" Bearer {empty_key} ")
    buyer.see("Your balance is used up")
    buyer.picture("empty-balance")
    for screen, text in (
        ("Usage", "No calls"),
        ("Charges", "No calls"),
        ("Statement", "Nothing to"),
    ):
        buyer.go(screen)
        buyer.see(text)
        buyer.picture(f"empty-{screen.lower()}")
    buyer.press("Sign out")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0

    # With a history. A link to a screen leads there after the sign-in.
    page.goto(page.url.replace("prices", "usage"))
    buyer.sign_in(key)
    buyer.see("By key")
    buyer.picture("usage")
    buyer.go("Balance")
    buyer.see("Your balance is low")
    buyer.see("About 2 days")
    buyer.picture("balance")
    buyer.go("Prices")
    buyer.see("$0.1125 per call")
    buyer.go("Statement")
    buyer.see(NAME)
    buyer.picture("statement")

    buyer.go("Keys")
    buyer.press("Rotate")
    page.go_back()
    expect(buyer.dialog).to_have_count(0)
    buyer.go("Keys")
    tab_to("New key")
    page.keyboard.type(NAME)
    page.get_by_label("Budget").fill("0.2")
    page.get_by_label("Only these models").fill("smal")
    buyer.press("Create")
    buyer.see('did you mean "small"?')
    buyer.picture("key-form")
    page.get_by_label("Only these models").fill("")
    page.keyboard.press("Enter")
    buyer.see("It is shown only now")
    page.keyboard.press("Escape")
    further = buyer.save_key("Done")
    assert [call(further).status for _ in range(2)] == [200, 402]
    buyer.press("Rotate")
    buyer.press("Rotate")
    key, old = buyer.save_key("Done"), key
    assert call(old).status == 401
    buyer.see("$0.0875 left of $0.20")
    buyer.picture("keys")

    # A new row changes neither the selection nor the focus.
    buyer.go("Charges")
    buyer.see("served")
    buyer.picture("charges")
    page.get_by_role("button", name="Next page").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('tbody code'))")
    selected = page.evaluate("getSelection().toString()")
    request_id = call(key).headers["x-request-id"]
    poll()
    buyer.see(request_id)
    assert page.evaluate("getSelection().toString()") == selected != request_id
    expect(page.get_by_role("button", name="Next page")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text(request_id)).to_have_count(0)
    page.get_by_role("searchbox").fill("nobody's")
    buyer.see("None of your calls")

    # Failed: old figures stay and say so, but never under another filter.
    page.context.set_offline(True)
    buyer.see("The shop cannot be reached. Trying again")
    buyer.picture("offline")
    page.get_by_role("searchbox").fill(request_id)
    buyer.see("Try again")
    buyer.picture("failed")
    page.context.set_offline(False)
    expect(page.get_by_role("row")).to_have_count(2)

    # Slow.
    held = []
    page.route("**/usage?*", lambda route: held.append(route))
    buyer.go("Usage")
    buyer.see("taking longer than usual")
    buyer.picture("slow")
    for route in held:
        route.continue_()
    page.unroute("**/usage?*")
    buyer.see("By key")
    expect(page.locator("#connection")).to_be_hidden()

    # A further key sees its own use, and is signed out once it is deleted.
    buyer.press("Sign out")
    buyer.go("Sign in")
    page.get_by_label("Remember it").check()
    buyer.sign_in(further)
    buyer.see("Left of this key's budget")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(4)
    other = Shopper(page.context.new_page(), Path(folder))
    other.page.goto(page.url)
    other.see("Left of this key's budget")
    other.press("Sign out")
    other.go("Sign in")
    other.sign_in(key)
    other.go("Keys")
    other.press("Delete")
    other.press("Delete")
    expect(other.page.get_by_role("row")).to_have_count(2)
    other.press("Sign out")
    other.go("Sign in")
    other.sign_in(empty_key)
    other.see("used up")
    signed = {"Authorization": f"Bearer {empty_key}"}
    own = page.request.get(f"{seller}/_ce/account", headers=signed).json()["key"]["id"]
    page.request.post(f"{seller}/_ce/keys/{own}/rotate", headers=signed)
    other.see("You have been signed out")
    assert call(further).status == 401
    print(json.dumps({"faults": buyer.faults + other.faults, "urls": buyer.urls}))
