"""Usage: attend.py LINK TEXT BUTTON VERB [TYPED]. Deals with one thing that needs a person."""

import json
import sys

from chromium import new_page
from playwright.sync_api import expect

link, text, button, verb, *typed = sys.argv[1:]
with new_page() as page:
    page.goto(link)
    row = page.locator("tbody tr").filter(has_text=text)
    row.get_by_role("button", name=button).click()
    heading = (dialog := page.get_by_role("dialog")).get_by_role("heading").inner_text()
    for each in typed:
        dialog.get_by_role("textbox").fill(each)
    dialog.get_by_role("button", name=verb).click()
    result = page.locator(".report").inner_text()
    expect(row).to_have_count(0, timeout=20_000)
    print(json.dumps([heading, result]))
