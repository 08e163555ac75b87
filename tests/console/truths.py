"""Usage: truths.py WORLD. Puts the console through each case, and prints those that fail."""

import json
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from http.client import IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from at_console import Operator
from chromium import new_page
from playwright.sync_api import expect

world = json.loads(sys.argv[1])
folder = Path(world["folder"])
LONG = "Gesellschaft-für-außerordentlich-lange-Namen-" * 4
SCREENS = ("overview", "apps", "runners", "flows", "sessions", "earnings", "customers", "blocks")
CASES = []
case = CASES.append


@contextmanager
def flaky_app():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "100" if "half" in self.path else "4")
            self.end_headers()
            self.wfile.write(b"half")

    with ThreadingHTTPServer(("127.0.0.1", world["flaky_port"]), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


@case
def sessions_and_calls_paid_on_other_rails_are_shown(me):
    rail, payer = world["hall"]
    me.visit(f"sessions?q={rail}")
    expect(me.row(payer)).to_contain_text("hall")
    me.press("Stop")
    expect(me.dialog).to_contain_text("fixed price for the whole session, and gets nothing back")
    me.agree("Stop")
    me.see(f"Stopped the session of {payer} on hall.")
    me.visit("earnings?by=rail")
    expect(me.row("x402").first).to_contain_text("$0.125")
    expect(me.row(rail).first).to_contain_text("$0.01" if rail == "tickets" else "$0.135")


@case
def a_slow_click_a_selection_and_the_focus_outlast_updates(me):
    buyer = me.customer()
    me.call("/events", buyer)
    me.visit(f"sessions?q={buyer['id']}")
    stop = me.row(buyer["name"]).get_by_role("button")
    stop.hover()
    me.page.mouse.down()
    me.call("/events", buyer)
    me.polls("sessions")
    me.page.mouse.up()
    expect(me.dialog).to_be_visible()
    me.page.keyboard.press("Escape")
    me.polls("sessions", 1)
    expect(stop.first).to_be_focused()
    (handle := me.main.locator("tbody code").first).dblclick()
    me.polls("sessions", 1)
    assert me.page.evaluate("String(getSelection())").strip() == handle.inner_text()


@case
def rows_stay_under_the_pointer_and_a_dialog_names_its_subject(me):
    first, second, third = (me.customer(f"Pointed {each}") for each in "ABC")
    streams = [me.call("/events", each) for each in (first, second, third)]
    me.visit("sessions?q=Pointed&order=payer_name")
    me.row("Pointed B").get_by_role("button").hover()
    streams[0].close(), streams[0].connection.close()
    expect(me.row("Pointed A")).to_contain_text("ended")
    me.page.mouse.down(), me.page.mouse.up()
    expect(me.dialog.get_by_role("heading")).to_contain_text("of Pointed B on chat-1")
    me.agree("Stop")
    me.see("Stopped the session of Pointed B")
    expect(me.main.locator("tbody tr")).to_have_count(1)
    assert [each["payer"] for each in me.api("GET", "sessions?q=Pointed")["sessions"]] == [
        third["id"]
    ]


@case
def leaving_closes_a_dialog_and_an_action_reports_its_result(me):
    one, other = me.customer(), me.customer()
    me.visit(f"customers/{other['id']}")
    me.page.evaluate("id => location.hash = `#/customers/${id}`", one["id"])
    expect(me.main.get_by_role("heading", level=1)).to_have_text(one["name"])
    me.press("Credit")
    expect(me.dialog.get_by_role("heading")).to_have_text(f"Credit {one['name']}")
    me.page.go_back()
    expect(me.dialog).to_have_count(0)
    held = []
    me.page.route("**/credit", lambda route: held.append(route))
    me.press("Credit")
    me.page.get_by_label("Amount in USD").fill("5")
    me.agree("Add credit")
    expect(me.dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    held[0].continue_()
    me.see(f"The balance of {other['name']} is $15.00.")
    me.page.unroute("**/credit")


@case
def a_large_debit_must_be_confirmed_and_a_refusal_has_its_fields_label(me):
    buyer = me.customer()
    me.visit(f"customers/{buyer['id']}")
    me.press("Debit")
    (amount := me.page.get_by_label("Amount in USD")).fill("2,50")
    me.agree("Take back")
    me.see("Amount in USD must be a decimal number, with a point and no comma")
    amount.fill("1.000")
    me.see("That is $1.00.")
    amount.fill("250")
    me.agree("Take back")
    assert me.api("GET", f"customers/{buyer['id']}")["balance_usd"] == "10"
    me.page.get_by_label("This is unusually large").check()
    me.agree("Take back")
    me.see("is -$240.00.")
    expect(me.row("Debit")).to_contain_text("-$250.00")
    assert me.download("Statement as CSV").strip().endswith(",-240")


@case
def only_edited_fields_are_sent(me):
    buyer = me.customer()
    me.visit(f"customers/{buyer['id']}")
    me.press("Change limits")
    me.api("POST", f"customers/{buyer['id']}/limit", {"calls_at_once": 7}, at="elsewhere")
    me.page.get_by_label("Requests a minute").fill("1.000")
    me.agree("Save")
    me.see("Requests a minute must be a whole number.")
    me.page.get_by_label("Requests a minute").fill("600")
    me.agree("Save")
    me.see("Saved: Requests a minute.")
    limits = me.api("GET", f"customers/{buyer['id']}")["limits"]
    assert (limits["requests_per_minute"], limits["calls_at_once"]) == (600, 7)


@case
def a_customers_keys_are_added_and_deleted(me):
    buyer = me.customer()
    me.visit(f"customers/{buyer['id']}")
    me.press("Add a key")
    me.dialog.get_by_label("Name").fill("laptop")
    me.dialog.get_by_label("Budget in USD").fill("1")
    me.agree("Add")
    key = {"key": me.page.get_by_label("API key").input_value()}
    me.page.get_by_label("I have saved this key").check()
    me.agree("Done")
    assert me.call("/a", key).status == 200
    expect(me.row("laptop")).to_contain_text("$0.875 of $1.00")
    me.press("Delete", me.row("laptop"))
    me.agree("Delete")
    me.see(f"Deleted “laptop” of {buyer['name']}.")
    assert me.call("/a", key).status == 401


@case
def flows_are_live_or_visibly_paused(me):
    buyer = me.customer()
    me.call("/first", buyer).read()
    me.visit(f"flows?q={buyer['id']}")
    me.row("/first").get_by_text("$0.125").click()
    me.see("Paused while you are in the list")
    me.page.mouse.move(0, 0)
    me.call("/second", buyer).read()
    me.see("GET /second")
    me.miss("Paused")
    me.row("/first").get_by_role("link").first.focus()
    me.page.keyboard.press("Tab")
    me.see("Paused while you are in the list")


@case
def a_bad_range_shows_an_error_and_no_figures_and_the_address_keeps_a_range(me):
    me.visit("earnings")
    me.see("Owed to buyers")
    me.page.get_by_label("To", exact=True).press_sequentially("11312027")
    me.see("To must be a day or a month")
    me.miss("Owed to buyers")
    me.press("Charges as CSV")
    me.see("The download failed")
    me.agree("Done")
    me.page.get_by_label("To", exact=True).fill("2001-01-01")
    me.see("From must not be after To.")
    me.miss("Owed to buyers")
    me.page.get_by_label("From").fill("")
    me.see("Owed to buyers")
    me.page.reload()
    expect(me.page.get_by_label("From")).to_have_value("")
    expect(me.page.get_by_label("To", exact=True)).to_have_value("2001-01-01")


@case
def a_failed_call_shows_who_failed_who_called_and_no_charge(me):
    buyer, poor = me.customer(), me.customer(usd="0.01")
    for path, who, reason, cause in (
        ("/boom", buyer, "app_error", "The app"),
        ("/a", poor, "underpaid", "The client"),
    ):
        me.call(path, who).read()
        me.visit(f"flows?q={who['name']}")
        expect(me.row(reason)).to_contain_text(who["name"])
        expect(me.row(reason)).to_contain_text("$0.00")
        me.row(reason).get_by_role("link").first.click()
        expect(me.main.get_by_text(cause, exact=True)).to_be_visible()


@case
def failures_show_the_present_state_true_counts_and_exactly_their_flows(me):
    buyer = me.customer()
    assert me.call("/flaky", buyer).status == 503
    me.visit("overview")
    expect(me.row("Runner flaky-1")).to_contain_text("Start the app")
    expect(me.row("No runner is up")).to_contain_text("Start the app")
    with flaky_app():
        expect(me.row("No runner is up")).to_contain_text("it works again")
        me.miss("Start the app")
        with suppress(IncompleteRead):
            me.call("/flaky/half", buyer).read()
        for _ in range(1500):
            me.call("/a", {"key": "sk-ce-wrong"}).read()
            me.close_calls()
        expect(me.row("unknown or revoked").filter(has_text="1,50")).to_have_count(1)
        broke = me.row("The app broke off")
        broke.get_by_role("link", name="1", exact=True).click()
    expect(me.main.locator("tbody tr")).to_have_count(1)
    expect(me.row("/flaky/half")).to_contain_text("broke off")
    expect(me.page.get_by_label("Runner", exact=True)).to_have_value("flaky-1")
    expect(me.page.get_by_label("Status", exact=True)).to_have_value("200")


@case
def prices_are_those_that_are_charged_and_exact(me):
    for screen, name in (("runners", "chat-1"), ("apps", "chat")):
        me.visit(screen)
        for price in ("$0.30 per call", "$0.125 per call", "$0.0002 per call"):
            expect(me.row(name)).to_contain_text(price)
    buyer = me.customer()
    me.call("/run/predict", buyer).read()
    me.visit(f"customers/{buyer['id']}")
    me.see("$9.9998")
    me.visit(f"flows?q={buyer['id']}")
    me.see("GET /run/predict")


@case
def runners_and_customers_show_their_true_state(me):
    buyer = me.customer()
    me.call("/_ce/apps/left/app/events", buyer)
    me.visit("runners?app=lab")
    expect(me.row("right")).to_contain_text('The pool "gpu" allows 1 at once')
    runners = json.loads((file := folder / "runners.json").read_text())["runners"]
    file.write_text(json.dumps({"runners": [each for each in runners if each["id"] != "left"]}))
    me.api("POST", "reload")
    expect(me.row("removed")).to_contain_text("It has left the configuration")
    me.visit(f"customers/{buyer['id']}")
    me.press("Block")
    me.agree("Block")
    me.see(f"Blocked {buyer['name']}.")
    expect(me.main.get_by_text("blocked", exact=True)).to_be_visible()
    me.visit("blocks")
    me.press("Block a client")
    me.dialog.get_by_label("Who").fill("nobody at all")
    me.agree("Block")
    me.see('No customer has the id or name "nobody at all".')


@case
def long_lists_have_search_order_a_count_and_pages(me):
    crowd = [me.customer(f"Crowd {number:03}", str(number)) for number in range(1, 601)]
    for number, each in enumerate(crowd):
        me.call("/events", each) if number < 120 else me.call("/a", each).read()
    for address, total in (
        ("customers?q=crowd", 600),
        ("flows?state=open&q=/events", 120),
        ("sessions?q=crowd", 120),
        ("earnings?by=payer&q=crowd", 480),
    ):
        me.visit(address)
        me.see(f"50 of {total}")
        before = me.main.locator("tbody tr").first.inner_text()
        me.press("Next page")
        expect(me.main.locator("tbody tr").first).not_to_have_text(before)
    me.visit("customers?q=crowd")
    me.press("Balance")
    expect(me.main.locator("tbody tr").first).to_contain_text("Crowd 600")
    me.page.get_by_role("searchbox").fill("CROWD 42")
    me.see("10 in all")


@case
def filters_narrow_the_totals_the_chart_and_the_exports(me):
    buyer, other = me.customer("Filtered"), me.customer()
    for path, who in (("/a", buyer), ("/dear", buyer), ("/dear", other)):
        me.call(path, who).read()
    me.visit("earnings?by=key")
    me.page.get_by_label("Payer", exact=True).fill("filtered")
    expect(me.row("Filtered")).to_contain_text("$0.425")
    expect(me.main.locator("svg title").last).to_contain_text("0.425 USD")
    charges = me.download("Charges as CSV").splitlines()[1:]
    assert [buyer["id"] in line and line.endswith("Filtered") for line in charges] == [True] * 2
    me.page.get_by_label("Runner", exact=True).fill("right")
    me.see("Nothing was charged")
    me.visit("earnings?by=entry&payer=Filtered")
    expect(me.row("Credit")).to_contain_text("$10.00")


@case
def a_customer_made_by_a_top_up_can_be_opened_and_named(me):
    me.visit(f"customers?q={world['nameless']}")
    me.main.get_by_role("link", name=world["nameless"]).click()
    me.press("Change name or terms")
    me.dialog.get_by_label("Name").fill("\u0645\u06cc\u200c\u0631\u0648\u00a0Lab")
    me.agree("Save")
    expect(me.main.get_by_role("heading", level=1)).to_contain_text("Lab")


@case
def an_old_request_id_finds_its_entry_and_a_path_is_found_as_it_was_called(me):
    me.visit(f"flows?q={world['old_request_id']}")
    me.main.get_by_role("link", name="The accounts have the request").click()
    expect(me.row("Earlier")).to_contain_text("-$0.125")
    me.call("/_ce/apps/chat-1/app/as-called", me.customer()).read()
    me.visit("flows?q=/apps/chat-1/app/as-called")
    me.see("GET /_ce/apps/chat-1/app/as-called")


@case
def a_hook_that_raises_shows_its_message_and_line_until_it_is_mended(me):
    plugin = folder / "mine.py"
    good = plugin.read_text()
    plugin.write_text(good.replace("pass", "int('ten')"))
    me.api("POST", "reload")
    assert me.call("/a").status == 500
    me.visit("overview")
    me.main.get_by_role("link", name="Plugin mine").click()
    expect(me.row("mine")).to_contain_text("mine.py, line 6")
    plugin.write_text(good)
    me.press("Reload")
    me.agree("Reload")
    me.see("Changed: plugin mine.")
    me.miss("ValueError")


@case
def money_and_buttons_stay_in_view_on_a_phone_and_beside_long_names(me):
    buyer = me.customer(LONG, "987654321.25")
    stream, failed = (me.call(path, buyer) for path in ("/events", "/boom"))
    me.call(f"/{LONG.encode('ascii', 'ignore').decode()}", buyer).read()
    me.api("POST", "blocks", {"address": "192.0.2.0/24"})
    pages = [f"customers/{buyer['id']}", f"flows/{failed.headers['X-Request-Id']}", "plugins"]
    for width in (1280, 360):
        me.page.set_viewport_size({"width": width, "height": 720})
        for address in (*SCREENS, *pages, "earnings?by=key", "earnings?by=entry"):
            me.visit(address)
            me.miss("Loading…")
            me.page.screenshot(
                path=folder / f"{address.replace('/', '-')[:14]}-{width}.png",
                full_page=True,
                clip={"x": 0, "y": 0, "width": width, "height": 1500},
            )
            assert me.page.evaluate(CUT_OFF) == [], (address, width)
    stream.close()


CUT_OFF = """() => [...document.querySelectorAll("main :is(td > div, button, .figures b, dd)")]
  .filter((each) => each.checkVisibility())
  .filter((each) => each.getBoundingClientRect().right > innerWidth
    || each.scrollWidth > each.clientWidth + 1)
  .map((each) => each.textContent).slice(0, 3)"""


@case
def a_wrong_token_or_an_expired_link_gets_a_message_and_does_no_harm(me):
    me.visit("plugins?pass=expired")
    me.page.goto(f"{world['here'][0]}/console/#/apps?pass=expired")
    me.see("You are still signed in.")
    me.see("Runners up")
    me.page.get_by_role("button", name="Sign out").click()
    me.page.reload()
    me.page.get_by_label("Admin token").fill("wrong")
    me.press("Sign in")
    me.see("That is not this gateway's token.")
    me.page.get_by_label("Admin token").fill(f" {world['here'][1]} ")
    me.press("Sign in")
    me.see("Runners up")


with new_page(locale="en-US") as page:
    faults, me = {}, Operator(page, world)
    page.on("pageerror", lambda error: faults.setdefault("page", str(error)))
    page.goto(world["link"])
    me.see("Earned today")
    for each in CASES:
        try:
            page.set_viewport_size({"width": 1280, "height": 720})
            each(me)
        except Exception:
            faults[each.__name__] = traceback.format_exc(2)[-900:]
        me.close_calls()
    print(json.dumps(faults))
