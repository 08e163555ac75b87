"""Opens 50 event streams from one page in Chromium, then one more request and a WebSocket."""

import json
import sys

from chromium import new_page

STREAMS = """async () => {
    const first = (n) => new Promise((resolve, reject) => {
        const source = new EventSource(`/held?n=${n}`);
        source.onmessage = (event) => resolve(event.data);
        source.onerror = reject;
    });
    const events = await Promise.all([...Array(50).keys()].map(first));
    const open = await (await fetch("/open", {method: "POST", body: "x"})).text();
    const socket = new WebSocket(`wss://${location.host}/ws`);
    await new Promise((resolve, reject) => ([socket.onopen, socket.onerror] = [resolve, reject]));
    return [performance.getEntriesByType("navigation")[0].nextHopProtocol, events, open];
}"""

with new_page(ignore_https_errors=True) as page:
    page.goto(sys.argv[1])
    print(json.dumps(page.evaluate(STREAMS)))
