"""Pays on the built-in page with a keyboard, at a small phone's width. Prints what it saw."""

import json
import sys

from chromium import new_page

url, folder = sys.argv[1:]
with new_page(viewport={"width": 320, "height": 568}) as page:
    errors = []
    # The page has no icon, which is no fault.
    page.on("console", lambda line: "favicon" in line.location["url"] or errors.append(line.text))
    page.goto(url)
    page.keyboard.press("Tab")
    button = page.locator(":focus")
    seen = {
        "focused": button.inner_text(),
        "fits": page.evaluate("document.documentElement.scrollWidth") <= 320,
        "is_easy_to_tap": button.bounding_box()["height"] >= 44,
    }
    page.screenshot(path=f"{folder}/pay.png")
    page.keyboard.press("Enter")
    page.wait_for_url(lambda now: now != url)
    page.emulate_media(color_scheme="dark")
    page.screenshot(path=f"{folder}/paid.png")
    print(json.dumps(seen | {"ending": page.inner_text("h1"), "errors": errors}))
