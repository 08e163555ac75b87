// Apps, and their runners.

import { change, fill } from "./api.js";
import { capital } from "./parts.js";
import { ask, confirm } from "./widgets/dialogs.js";
import { badge, button, card, field, h, link, title } from "./widgets/dom.js";
import { count, duration, query, usd } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const TONES = { ready: "good", full: "warn", draining: "warn", removed: "dim", starting: "dim" };
const MOST_PRICES = 4;

function prices({ prices }) {
  const more = prices.length - MOST_PRICES;
  const lines = prices.slice(0, MOST_PRICES).map((text) => h("div", {}, text));
  return lines.length ? [lines, more > 0 && h("div.dim", {}, `and ${count(more)} more`)] : "Nothing for sale";
}

const inUse = (used, most) => [
  `${count(used)} of ${count(most)}`,
  h("meter", { value: used, max: most || 1, "aria-hidden": "true" }),
];

const APPS = [
  ["App", (each) => link(`#/runners${query({ app: each.name })}`, each.name), "wrap", "name"],
  [
    "Runners up",
    (each) =>
      badge(
        each.up === 0 ? "bad" : each.up < each.runners ? "warn" : "good",
        `${count(each.up)} of ${count(each.runners)}`,
      ),
    "",
    "up",
  ],
  ["In use", (each) => inUse(each.calls, each.capacity), "number", "calls"],
  ["Waiting", (each) => count(each.waiting), "number", "waiting"],
  ["Have waited", (each) => count(each.waited), "number", "waited"],
  ["Mean wait", (each) => (each.waited ? duration(each.mean_wait_ms) : null), "number", "mean_wait_ms"],
  ["Failovers", (each) => count(each.failovers), "number", "failovers"],
  ["Price", prices, "wrap.long"],
];

export function apps(view) {
  const rows = list(view, {
    columns: APPS,
    keyOf: (each) => each.name,
    search: "App",
    none: "No app is at the root. Add [apps] or [sidecar] to the configuration.",
  });
  const about = h("p.dim", {}, "Queues, waits and failovers are this replica's, since it started.");
  return { nodes: [title("Apps", about), card(null, rows)], refresh: () => fill(rows, "apps"), seconds: 2 };
}

const state = ({ state, reason, remedy }) => [
  badge(TONES[state] ?? "bad", state),
  reason && h("div.dim", {}, `${capital(reason)}. ${remedy ?? ""}`),
];

function drainOrResume({ id, drained, state }) {
  const act = (verb, result) => () => change("POST", `runners/${encodeURIComponent(id)}/${verb}`).then(() => result);
  if (drained)
    return button("Resume", () => ask(`Resume ${id}?`, null, "Resume", act("resume", `${id} takes work again.`)));
  const text = "It takes no new work, on any replica, until you resume it. Its sessions go on.";
  const drain = () => confirm(`Drain ${id}?`, text, "Drain", act("drain", `${id} takes no new work.`));
  return state === "removed" ? "" : button("Drain", drain);
}

const RUNNERS = [
  ["Runner", (each) => link(`#/flows${query({ runner: each.id })}`, each.id), "wrap", "id"],
  ["App", (each) => each.app, "wrap", "app"],
  ["State", state, "wrap", "state"],
  [
    "In use",
    // A pool may leave it fewer slots than its own capacity.
    (each) =>
      link(
        `#/sessions${query({ runner: each.id })}`,
        inUse(each.sessions, each.ready ? each.sessions + each.free : each.capacity),
      ),
    "number",
    "sessions",
  ],
  ["Busy", (each) => `${each.busy_percent}%`, "number", "busy_percent"],
  ["Earned an hour", (each) => usd(each.usd_per_hour), "number", "usd_per_hour"],
  ["Price", prices, "wrap.long"],
  ["", drainOrResume, "number"],
];

export function runners(view) {
  const rows = list(view, {
    columns: RUNNERS,
    search: "Runner, state or reason",
    fields: field("App", "app", view.query.app),
    none: "There is no such runner. Run a sidecar, list one in [apps], or have one send heartbeats.",
  });
  const about = h("p.dim", {}, "Busy and earned are for the last hour, as this replica saw it.");
  const refresh = () => fill(rows, "runners", { app: view.query.app?.trim() });
  return { nodes: [title("Runners", about), card(null, rows)], refresh, seconds: 2 };
}
