"""Usage: use.py APP URL... Uses the app at each URL as a person would, and prints the results."""

import asyncio
import json
import sys

from chromium import new_page

ECHO = """() => new Promise((done) => {
  const socket = new WebSocket(location.href.replace("http", "ws") + "ws");
  socket.onopen = () => socket.send("hi");
  socket.onmessage = (event) => done(event.data);
})"""


def fastapi(page, url):
    page.goto(f"{url}/login")
    return [page.url.removeprefix(url), page.inner_text("h1"), page.evaluate(ECHO)]


def gradio(page, url):
    page.goto(f"{url}/")
    page.get_by_label("name").fill("Ada")
    page.get_by_role("button", name="Submit").click()
    page.wait_for_function("[...document.querySelectorAll('textarea')].at(-1).value")
    return page.get_by_label("output").input_value()


def jupyterlab(page, url):
    page.goto(f"{url}/lab?token=secret&reset")
    page.locator(".jp-LauncherCard[data-category=Console]").first.click()
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-CodeConsole-promptCell .cm-content").fill("6 * 7")
    page.keyboard.press("Shift+Enter")
    return page.locator(".jp-OutputArea-executeResult pre").inner_text()


async def mcp(url):
    from mcp import Client

    async with Client(f"{url}/mcp") as client:
        return (await client.call_tool("add", {"a": 2, "b": 3})).content[0].text


app, *urls = sys.argv[1:]
if app == "mcp":
    print(json.dumps([asyncio.run(mcp(url)) for url in urls]))
else:
    with new_page() as page:
        use, results = globals()[app], []
        for url in urls:
            page.context.clear_cookies()
            results.append(use(page, url))
        print(json.dumps(results))
