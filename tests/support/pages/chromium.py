"""For scripts that run in the apps' environment: a page that can reach loopback alone."""

import shutil
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

FLAGS = [
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND,"
    " EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--disable-background-networking",
    "--no-proxy-server",
]


@contextmanager
def new_page(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_context(**options).new_page()
        page.set_default_timeout(30_000)
        try:
            yield page
        except Exception:
            print(page.url, page.inner_text("body"), file=sys.stderr)
            raise
