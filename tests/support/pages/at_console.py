"""For scripts in the browser: an operator at the console, and the API to arrange things."""

import http.client
import itertools
import json
from urllib.parse import urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=20_000)


def request(url, method="GET", body=None, **headers):
    """The answer, unread, so that a stream stays open until `.connection` is closed."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request(method, url.partition(parts.netloc)[2], body and json.dumps(body), headers)
    answer = connection.getresponse()
    answer.connection = connection
    return answer


class Operator:
    """`world` has the gateway's `url`, and each admin listener's URL and token."""

    def __init__(self, page, world):
        self.page, self.world = page, world
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog")
        self.open, self._numbers = [], itertools.count(1)

    def api(self, method, path, body=None, at="here"):
        """`elsewhere` is another replica, if there is one."""
        url, token = self.world[at]
        answer = request(f"{url}/api/{path}", method, body, Authorization=f"Bearer {token}")
        found = json.load(answer)
        assert answer.status == 200, found
        return found

    def customer(self, name="", usd="10"):
        body = {"name": name or f"Buyer {next(self._numbers)}", "credit_usd": usd}
        return self.api("POST", "customers", body, at="elsewhere")

    def call(self, path, customer=None, method="GET"):
        headers = {"Authorization": f"Bearer {customer['key']}"} if customer else {}
        self.open.append(answer := request(self.world["url"] + path, method, **headers))
        return answer

    def close_calls(self):
        while self.open:
            (answer := self.open.pop()).close()
            answer.connection.close()

    def visit(self, address):
        self.page.mouse.move(0, 0)
        self.page.goto(f"{self.world['here'][0]}/console/#/{address}")
        self.page.reload()
        expect(self.main.get_by_role("heading", level=1)).to_be_visible()

    def row(self, text):
        return self.main.locator("tbody tr").filter(has_text=text)

    def press(self, name, within=None):
        (within or self.main).get_by_role("button", name=name, exact=True).first.click()

    def agree(self, verb):
        self.press(verb, self.dialog)

    def see(self, text):
        expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible()

    def miss(self, text):
        expect(self.main.get_by_text(text).filter(visible=True)).to_have_count(0)

    def polls(self, route, count=2):
        """Wait until the screen has asked for this so many more times."""
        for _ in range(count):
            with self.page.expect_response(lambda answer: f"/api/{route}" in answer.url):
                pass

    def download(self, name):
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path().read_text()
