import { fill, getIfPresent } from "./api.js";
import { payer, status } from "./parts.js";
import { button, card, choice, code, field, h, link, region, title } from "./widgets/dom.js";
import { clock, duration, usd } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const STATUSES = { "": "Any", failed: "Failed", "2xx": "2xx", "4xx": "4xx", "5xx": "5xx" };
const STATES = { "": "Any", open: "Open", ended: "Ended" };
const REQUEST_ID = /^\w+-\d+$/;

const request = (flow) =>
  link(`#/flows/${flow.id}`, code(`${flow.method} ${flow.prefix}${flow.path}`.trim() || "malformed"));
const COLUMNS = [
  ["Time", (flow) => clock(flow.time), "", "time"],
  ["Status", status, "", "status"],
  ["Request", request, "wrap", "path"],
  ["Runner", (flow) => flow.runner, "wrap", "runner"],
  ["Caller", (flow) => payer(flow) ?? flow.client, "wrap", "payer"],
  ["Reason", (flow) => flow.reason, "", "reason"],
  ["Took", (flow) => duration(flow.duration_ms), "number", "duration_ms"],
  ["Charge", (flow) => usd(flow.charge_usd), "number", "charge_usd"],
];

export function flows(view) {
  const given = view.query;
  const rows = list(view, {
    columns: COLUMNS,
    search: "Request id, path, client or payer",
    fields: [
      choice("Status", "status", given.status, given.status ? { [given.status]: given.status, ...STATUSES } : STATUSES),
      choice("State", "state", given.state, STATES),
      field("Runner", "runner", given.runner),
      field("Reason", "reason", given.reason),
    ],
    none: "No recent request matches. They appear here as they come.",
  });
  const older = region((id) => id && h("p", {}, link(`#/flows/${id}`, `The accounts have the request ${id}.`)));
  older.show(null);
  const pause = button("Pause", () => {
    rows.pause(pause.textContent === "Pause");
    pause.textContent = pause.textContent === "Pause" ? "Resume" : "Pause";
  });
  async function refresh() {
    const { status, state, runner, reason } = view.query;
    const { q } = rows.asked();
    const page = await fill(rows, "flows", { status, state, runner, reason });
    const found = !page.count && REQUEST_ID.test(q ?? "") && (await getIfPresent(`flows/${q}`));
    older.show(found?.state === "forgotten" ? q : null);
  }
  const about = h("p.dim", {}, "Requests that this replica served. Bodies are not kept, and credentials are masked.");
  return { nodes: [title("Flows", pause, about), card(null, rows, older)], refresh, seconds: 1 };
}
