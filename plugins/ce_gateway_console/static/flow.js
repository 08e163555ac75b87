// One request.

import { change, getIfPresent } from "./api.js";
import { block } from "./blocks.js";
import { capital, ENTRIES, payer, payerName, status } from "./parts.js";
import { confirm } from "./widgets/dialogs.js";
import { button, card, code, empty, facts, h, link, region, table, title } from "./widgets/dom.js";
import { count, duration, exactly } from "./widgets/format.js";

export function flow({ id }) {
  const body = region(draw);
  let known = null;
  async function refresh() {
    // Its entry is written a moment after its end.
    const isFinal = known && known.state !== "open" && (!known.payer || known.entries.length > 0);
    if (!isFinal) known = (await getIfPresent(`flows/${id}`)) ?? known;
    body.show(known);
  }
  return { nodes: [link("#/flows", "← Flows"), body], refresh, seconds: 1 };
}

function cut({ id, method, path, ...flow }) {
  const subject = `${method} ${path} of ${payerName(flow) ?? flow.client}`;
  confirm(`Cut ${subject}?`, "The client gets an error, or its stream ends.", "Cut", async () => {
    await change("DELETE", `flows/${id}`);
    return `Cut ${subject}.`;
  });
}

function draw(flow) {
  if (!flow) return card(null, empty("Neither this replica nor the accounts know a request with that id."));
  const entries = flow.entries.length > 0 && card("In the accounts", table(ENTRIES, flow.entries));
  if (flow.state === "forgotten") {
    const why = "It was served by another replica, or too long ago for this one to have the rest.";
    return [title(`Request ${flow.id}`, h("p.dim", {}, why)), entries];
  }
  const headers = (list) =>
    list ? facts(list.map(([name, value]) => [name, code(value)])) : empty("No headers were kept.");
  const outcome = facts([
    ["Request id", code(flow.id)],
    ["Status", status(flow)],
    ["Reason", flow.reason],
    ["Message", capital(flow.message)],
    ["Caused by", flow.fault && `The ${flow.fault}`],
    ["What to do", flow.advice],
    ["Route", `${flow.route}, ${flow.protocol}`],
    ["Runner", flow.runner],
    ...flow.failovers.map(({ runner, reason }) => ["Moved from", `${runner}: ${reason}`]),
    ["Client", flow.client],
    ["Payer", flow.payer && [payer(flow), `, by ${flow.rail}`]],
    ["Charge", flow.charge_usd && exactly(flow.charge_usd)],
  ]);
  const times = facts([
    ["Began", new Date(flow.time).toLocaleString()],
    ["In the queue", flow.wait_ms ? duration(flow.wait_ms) : null],
    ["To the app's headers", duration(flow.headers_ms)],
    ["In all", duration(flow.duration_ms)],
    ...Object.entries(flow.plugins_ms).map(([name, ms]) => [`In plugin ${name}`, duration(ms)]),
    ["Sent to the app", `${count(flow.bytes_in)} bytes`],
    ["Sent to the client", `${count(flow.bytes_out)} bytes`],
  ]);
  return [
    title(
      `${flow.method} ${flow.prefix}${flow.path}`,
      flow.state === "open" &&
        h(
          "span",
          { key: "cut" },
          button("Cut", () => cut(flow)),
        ),
      button("Block address", () => block("address", flow.client)),
      flow.payer && button("Block payer", () => block("payer", flow.payer, payerName(flow))),
    ),
    h("div.columns", {}, card("Outcome", outcome), card("Time and size", times)),
    entries,
    h(
      "div.columns",
      { key: "headers" },
      card("Request headers", headers(flow.request_headers)),
      card("Response headers", headers(flow.response_headers)),
    ),
  ];
}
