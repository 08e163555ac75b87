import { change, get, getIfPresent } from "./api.js";
import { ask, confirm } from "./widgets/dialogs.js";
import {
  badge,
  button,
  card,
  choice,
  code,
  empty,
  facts,
  field,
  filters,
  h,
  link,
  region,
  table,
  title,
} from "./widgets/dom.js";
import { clock, count, duration, size, usd } from "./widgets/format.js";

const STATUSES = { "": "Any", failed: "Failed", "2xx": "2xx", "4xx": "4xx", "5xx": "5xx" };
const STATES = { "": "Any", open: "Open", ended: "Ended" };
const REPLICA = "Requests that this replica served. Bodies are not kept, and credentials are masked.";

export const flows = (view) => (view.id ? one(view.id) : all(view));

function status(flow) {
  const tone = !flow.failed
    ? flow.status < 400
      ? "good"
      : "dim"
    : flow.status >= 400 && flow.status < 500
      ? "warn"
      : "bad";
  return [
    flow.status && badge(tone, flow.status),
    " ",
    flow.state === "open" ? badge("accent", "open") : flow.failed && flow.status < 400 && badge("bad", "broke off"),
  ];
}

const COLUMNS = [
  ["Time", (flow) => clock(flow.time)],
  ["Status", status],
  ["Request", (flow) => link(`#/flows/${flow.id}`, code(`${flow.method} ${flow.path}`.trim() || "malformed"))],
  ["Runner", (flow) => flow.runner],
  ["Client", (flow) => flow.client],
  ["Payer", (flow) => flow.payer_name ?? flow.payer],
  ["Reason", (flow) => flow.reason],
  ["Took", (flow) => duration(flow.duration_ms), "number"],
  ["Size", (flow) => size(flow.bytes_out), "number"],
  ["Charge", (flow) => usd(flow.charge_usd), "number"],
];

function all(view) {
  const list = region((found, isFiltered) =>
    table(COLUMNS, found, isFiltered ? "No recent flow matches." : "No requests yet. They appear here as they come."),
  );
  const blocks = region(drawBlocks);
  let shownFor;
  let isPaused = false;
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
  });
  async function refresh() {
    const { q, status, state } = view.query;
    const wanted = JSON.stringify([q, status, state]);
    const [found, blocked] = await Promise.all([get("flows", { q, status, state }), get("blocks", { limit: 1000 })]);
    // Rows must not move from under the keyboard.
    const isHeld = isPaused || list.contains(document.activeElement);
    if (!isHeld || wanted !== shownFor) list.show(found.flows, Boolean(q || status || state));
    shownFor = wanted;
    blocks.show(blocked.blocks);
  }
  const fields = [
    field("Request id, path, client, runner, payer or reason", "q", view.query.q, { type: "search" }),
    choice("Status", "status", view.query.status, STATUSES),
    choice("State", "state", view.query.state, STATES),
  ];
  const head = title(
    "Flows",
    pause,
    button("Block…", () => block()),
    h("p.dim", {}, REPLICA),
  );
  return { nodes: [head, blocks, filters(view, fields), card(null, list)], refresh, seconds: 1 };
}

function block(kind = "address", value = "") {
  const body = [
    h("p", {}, "Its open requests are cut and new ones are refused, on every replica, until you lift the block."),
    choice("Kind", "kind", kind, { address: "Address or range", payer: "Payer" }),
    field("Who", "value", value, { required: true }),
  ];
  ask("Block a client", body, "Block", (given) => change("POST", "blocks", { [given.kind]: given.value }), "danger");
}

function drawBlocks(blocks) {
  const lift = ({ kind, value }) =>
    ask(`Lift the block on ${value}?`, null, "Lift", () =>
      change("DELETE", `blocks?${new URLSearchParams({ [kind]: value })}`),
    );
  const columns = [
    ["Who", (each) => each.payer_name ?? each.value],
    ["Kind", (each) => each.kind],
    ["Since", (each) => new Date(each.since).toLocaleString()],
    ["", (each) => button("Lift", () => lift(each)), "number"],
  ];
  return (
    blocks.length > 0 &&
    card(
      "Blocked",
      table(columns, blocks, null, (each) => each.value),
    )
  );
}

function one(id) {
  const body = region(drawOne);
  let known = null;
  async function refresh() {
    if (known?.state !== "ended") known = await getIfPresent(`flows/${encodeURIComponent(id)}`);
    body.show(known);
  }
  return { nodes: [link("#/flows", "← Flows"), body], refresh, seconds: 1 };
}

function drawOne(flow) {
  if (!flow) return card(null, empty("This replica has no flow with that id. It keeps only the last few thousand."));
  const cut = () =>
    confirm("Cut this request?", "The client gets an error, or its stream ends.", "Cut", () =>
      change("DELETE", `flows/${flow.id}`),
    );
  const headers = (list) =>
    list ? facts(list.map(([name, value]) => [name, code(value)])) : empty("No headers were kept.");
  const plugins = Object.entries(flow.plugins_ms).map(([name, ms]) => [`In plugin ${name}`, duration(ms)]);
  return [
    title(
      `${flow.method} ${flow.path}`,
      flow.state === "open" && button("Cut", cut),
      button("Block address", () => block("address", flow.client)),
      flow.payer && button("Block payer", () => block("payer", flow.payer)),
    ),
    h(
      "div.columns",
      {},
      card(
        "Outcome",
        facts([
          ["Request id", code(flow.id)],
          ["Status", status(flow)],
          ["Reason", flow.reason],
          ["Message", flow.message],
          ["Route", `${flow.route}, ${flow.protocol}`],
          ["Runner", flow.runner],
          ["Client", flow.client],
          ["Payer", flow.payer && `${flow.payer_name ?? flow.payer}, by ${flow.rail}`],
          ["Charge", flow.charge_usd && `${flow.charge_usd} USD`],
        ]),
      ),
      card(
        "Time and size",
        facts([
          ["Began", new Date(flow.time).toLocaleString()],
          ["To the app's headers", duration(flow.headers_ms)],
          ["In all", duration(flow.duration_ms)],
          ...plugins,
          ["Sent to the app", `${count(flow.bytes_in)} bytes`],
          ["Sent to the client", `${count(flow.bytes_out)} bytes`],
        ]),
      ),
    ),
    h(
      "div.columns",
      {},
      card("Request headers", headers(flow.request_headers)),
      card("Response headers", headers(flow.response_headers)),
    ),
  ];
}
