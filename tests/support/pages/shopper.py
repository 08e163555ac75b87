"""For scripts that use the shop as a buyer does."""

from playwright.sync_api import expect

expect.set_options(timeout=20_000)
LOOKS = (("light", 1280), ("dark", 1280), ("light", 360), ("dark", 360))


class Shopper:
    def __init__(self, page, folder):
        self.page, self._folder = page, folder
        self.dialog = page.get_by_role("dialog")
        #: Script errors, alerts and breaches of the policy, and every URL that was asked for.
        self.faults, self.urls = [], []
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("dialog", lambda alert: self.faults.append(alert.message))
        page.on("console", self._logged)
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("framenavigated", lambda frame: self.urls.append(frame.url))

    def _logged(self, line):
        is_bug = "Error" in line.text and "fetch" not in line.text and "status" not in line.text
        if is_bug or "Content Security" in line.text:
            self.faults.append(line.text)

    def go(self, name):
        self.page.get_by_role("banner").get_by_role("link", name=name, exact=True).click()
        expect(self.page.get_by_role("heading", level=1)).to_have_text(name)

    def press(self, name):
        where = self.dialog.last if self.dialog.count() else self.page
        where.get_by_role("button", name=name, exact=True).first.click()

    def see(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def save_key(self, verb):
        key = self.page.get_by_label("API key").input_value()
        self.page.get_by_label("I have saved this key").check()
        self.press(verb)
        return key

    def sign_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def picture(self, name):
        """In each look. Nothing may be wider than the screen."""
        for look, width in (*LOOKS[1:], LOOKS[0]):
            self.page.emulate_media(color_scheme=look)
            self.page.set_viewport_size({"width": width, "height": 720})
            too_wide = "[...document.querySelectorAll('html, .scroll, dialog')].filter("
            too_wide += "(each) => each.scrollWidth > each.clientWidth).length"
            assert not self.page.evaluate(too_wide), (name, width)
            self.page.screenshot(path=self._folder / f"{name}-{look}-{width}.png", full_page=True)
