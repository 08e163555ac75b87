import { change, getIfPresent } from "./api.js";
import { ask, confirm } from "./widgets/dialogs.js";
import {
  badge,
  button,
  card,
  code,
  empty,
  field,
  filters,
  h,
  link,
  pager,
  region,
  table,
  title,
} from "./widgets/dom.js";
import { count, duration, usd } from "./widgets/format.js";

const TONES = { ready: "good", full: "warn", draining: "warn" };
const NONE = "No runner matches. Run a sidecar, list one in runners_file, or have one send heartbeats.";

export function runners(view) {
  const list = region((page) =>
    page
      ? [
          table(RUNNERS, page.runners, NONE),
          page.count > 0 && h("p.dim", {}, `${count(page.count)} in all`),
          pager(view, page.next),
        ]
      : empty("This process has no orchestrator, so it has no runners."),
  );
  const sessions = region((page) => [
    table(SESSIONS, page?.sessions ?? [], "No session is open."),
    page?.next && h("p.dim", {}, "There are more. Choose a runner to see its own."),
  ]);
  async function refresh() {
    const { q, next } = view.query;
    const page = await getIfPresent("runners", { q, next });
    list.show(page);
    sessions.show(await getIfPresent("sessions", { runner: q && page?.runners.find((each) => each.id === q)?.id }));
  }
  const search = filters(view, field("Runner or app", "q", view.query.q, { type: "search" }));
  return { nodes: [title("Runners"), search, card(null, list), card("Sessions", sessions)], refresh, seconds: 2 };
}

function drainOrResume({ id, drained }) {
  const path = `runners/${encodeURIComponent(id)}`;
  if (drained)
    return button("Resume", () => ask(`Resume ${id}?`, null, "Resume", () => change("POST", `${path}/resume`)));
  const text = "It takes no new work, on any replica, until you resume it. Its sessions go on.";
  return button("Drain", () => confirm(`Drain ${id}?`, text, "Drain", () => change("POST", `${path}/drain`)));
}

function price(runner) {
  if (runner.price_usd == null) return "none of its own";
  const unit = runner.unit === "hour" ? "an hour" : runner.mode === "persistent" ? "a session" : "a call";
  return Number(runner.price_usd) ? [usd(runner.price_usd), ` ${unit}`] : "free";
}

const RUNNERS = [
  ["Runner", (each) => link(`#/runners?q=${encodeURIComponent(each.id)}`, each.id)],
  ["App", (each) => each.app],
  ["State", (each) => badge(TONES[each.state] ?? "bad", each.state)],
  ["Mode", (each) => each.mode],
  [
    "In use",
    (each) => [
      `${count(each.sessions)} of ${count(each.capacity)}`,
      h("meter", { value: each.sessions, max: each.capacity, "aria-hidden": "true" }),
    ],
    "number",
  ],
  ["Price", price, "number"],
  ["", drainOrResume, "number"],
];

const stop = ({ id }) =>
  confirm("Stop this session?", "Its streams are cut, and its payer is charged only for what was served.", "Stop", () =>
    change("DELETE", `sessions/${id}`),
  );

const SESSIONS = [
  ["Session", (each) => code(each.id)],
  ["Runner", (each) => each.runner],
  ["Payer", (each) => each.payer_name ?? each.payer],
  ["Open for", (each) => (each.seconds ? duration(each.seconds * 1000) : null), "number"],
  ["Streams on this replica", (each) => each.streams, "number"],
  ["", (each) => button("Stop", () => stop(each)), "number"],
];
