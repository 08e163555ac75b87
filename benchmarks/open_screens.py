"""Usage: open_screens.py LINK WAIT_URL SCREEN… Prints the medians of three visits to each."""

import json
import sys
import time
from statistics import median

from chromium import new_page

IS_DRAWN = "!document.querySelector('main .loading')?.checkVisibility()"

link, wait_url, *screens = sys.argv[1:]
with new_page() as page:

    def visit(screen: str) -> tuple[float, float]:
        page.goto("about:blank")
        page.request.post(wait_url)
        began = time.perf_counter()
        page.goto(f"{link.partition('#')[0]}#/{screen}")
        page.wait_for_function(f"() => document.querySelector('main h1') && {IS_DRAWN}")
        seconds = time.perf_counter() - began
        assert not page.get_by_role("alert").count(), page.inner_text("body")
        return seconds, page.request.post(wait_url).json()

    page.request.post(wait_url)
    time.sleep(6)
    found: dict[str, object] = {"idle": page.request.post(wait_url).json()}
    page.goto(link)
    page.get_by_text("Nobody is blocked").wait_for()
    for screen in screens:
        found[screen] = [median(each) for each in zip(*map(visit, [screen] * 3), strict=True)]
    with page.expect_response("**/api/traffic") as traffic:
        visit("overview")
    found["rate"] = median(step[1] for step in traffic.value.json()["steps"]) / 5
    print(json.dumps(found))
