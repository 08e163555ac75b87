// What has been spent: in totals, call by call, and as a month's statement.

import { get, send } from "./api.js";
import { keyName, spendingChart } from "./parts.js";
import { save, tell } from "./widgets/dialogs.js";
import {
  badge,
  button,
  card,
  choice,
  code,
  field,
  figure,
  filters,
  h,
  pager,
  region,
  table,
  title,
} from "./widgets/dom.js";
import { count, day, query, sum, usd, when } from "./widgets/format.js";

const PAGE = 50;
const MONTHS = 13;
const RANGES = { 7: "The last 7 days", 30: "The last 30 days", 90: "The last 90 days" };
const KINDS = {
  charge: "Call",
  refund: "Call refunded",
  credit: "Credit",
  debit: "Taken back",
  opening: "Brought forward",
};
const SHOWN = { "": "Payments and refunds", all: "Every entry" };

export function usage(view) {
  const days = () => (Object.hasOwn(RANGES, view.query.days) ? view.query.days : "30");
  const body = region(drawUsage);
  async function load(account) {
    const range = Number(days());
    const totals = await Promise.all(
      ["day", "model,app", "key"].map((by) => get("usage", { by, since: day(range - 1) })),
    );
    return () => body.show(range, account.key, ...totals.map(({ rows }) => rows));
  }
  return { nodes: [title("Usage", filters(view, choice("Period", "days", days(), RANGES))), body], load, seconds: 15 };
}

function drawUsage(days, ownKey, byDay, byModel, byKey) {
  const totals = (heading, name, rows) => {
    const columns = [
      [heading, (row) => h("bdi", {}, name(row))],
      ["Calls", (row) => count(row.calls), "number"],
      ["Spent", (row) => usd(row.usd), "number"],
    ];
    const sorted = rows.toSorted((a, b) => b.usd - a.usd);
    return table(columns, sorted, "No calls yet.", (row) => row.key ?? `${row.app} ${row.model}`);
  };
  const ofKey = (row) => (ownKey.first && row.key === ownKey.id ? "The first key" : (keyName(row) ?? "Earlier calls"));
  const total = (name) => count(byDay.reduce((soFar, row) => soFar + row[name], 0));
  return [
    h(
      "div.figures",
      {},
      figure("Spent", usd(sum(byDay.map((row) => row.usd)))),
      figure("Calls charged", total("calls")),
      figure("Calls not charged", total("uncharged")),
    ),
    card("Spending by day", spendingChart(byDay, days)),
    h(
      "div.columns",
      {},
      card(
        "By model or app",
        totals("Name", (row) => row.model || row.app, byModel),
      ),
      card("By key", totals("Key", ofKey, byKey)),
    ),
  ];
}

function used({ usage, estimated }) {
  const counts = Object.entries(usage).filter(([, number]) => number);
  const text = counts.map(([name, number]) => `${count(number)} ${name.replaceAll("_", " ")}`).join(", ");
  return text ? [text, estimated && " (estimated)"] : null;
}

function outcome({ kind, outcome, usd }) {
  if (kind === "refund") return badge("accent", "refunded");
  if (outcome === "summed") return badge("dim", "a day, added up");
  if (["served", "reserved", "client_stop"].includes(outcome)) return badge("good", "served");
  return badge(Number(usd) ? "warn" : "dim", outcome.replaceAll("_", " "));
}

export function charges(view) {
  const list = region(({ charges, next }, ownKey, { request_id }) => {
    const columns = [
      ["Time", (row) => when(row.time)],
      ["Request id", (row) => code(row.request_id)],
      ["For", (row) => h("bdi", {}, row.model || row.app)],
      ["Key", (row) => h("bdi", {}, ownKey.first && row.key === ownKey.id ? "First" : keyName(row))],
      ["Used", used, "wrap"],
      ["Result", outcome],
      ["Cost", (row) => usd(row.kind === "refund" ? `-${row.usd}` : row.usd), "number"],
    ];
    const none = request_id
      ? "None of your calls has that request id."
      : "No calls yet. Each shows here once it has ended.";
    return [table(columns, charges, none), pager(view, next)];
  });
  async function load(account) {
    const { request_id, next } = view.query;
    const page = await get("charges", { request_id: request_id?.trim(), next, kind: "charge,refund", limit: PAGE });
    return () => list.show(page, account.key, view.query);
  }
  const search = field("Request id", "request_id", view.query.request_id, { type: "search" });
  const head = title(
    "Charges",
    h("p.dim", {}, "Each answer has its request id in the header ", code("X-Request-Id"), "."),
  );
  return { nodes: [head, filters(view, search), card(null, list)], load, seconds: 5 };
}

function recentMonths() {
  const now = new Date();
  const firsts = Array.from(
    { length: MONTHS },
    (_, back) => new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back)),
  );
  const name = (first) => first.toLocaleDateString("en-US", { month: "long", year: "numeric", timeZone: "UTC" });
  return Object.fromEntries(firsts.map((first) => [first.toISOString().slice(0, 7), name(first)]));
}

export function statement(view) {
  const months = recentMonths();
  const month = () => (Object.hasOwn(months, view.query.month) ? view.query.month : day(0).slice(0, 7));
  const period = () => ({ since: month(), until: month() });
  const signed = (row) => (["charge", "debit"].includes(row.kind) && Number(row.usd) ? `-${row.usd}` : row.usd);
  const columns = [
    ["Time", (row) => when(row.time)],
    ["Entry", (row) => KINDS[row.kind] ?? row.kind],
    [
      "Detail",
      (row) => h("bdi", {}, row.request_id ? `${row.model || row.app}, ${row.request_id}` : row.reference),
      "wrap",
    ],
    ["Amount", (row) => usd(signed(row)), "number"],
  ];
  const body = region(({ charges, next }, days, name) => [
    h(
      "div.figures",
      {},
      figure(`Spent in ${name}`, usd(sum(days.map((row) => row.usd)))),
      figure("Calls charged", count(days.reduce((total, row) => total + row.calls, 0))),
    ),
    card(
      null,
      table(
        columns,
        charges,
        next ? "None so far. Older entries are on the next page." : `Nothing to show for ${name}.`,
      ),
      pager(view, next),
    ),
  ]);
  async function load() {
    const kind = view.query.show === "all" ? "all" : "credit,debit,refund";
    const [asked, name] = [period(), months[month()]];
    const [page, { rows }] = await Promise.all([
      get("charges", { ...asked, kind, next: view.query.next, limit: PAGE }),
      get("usage", asked),
    ]);
    return () => body.show(page, rows, name);
  }
  async function download({ currentTarget: self }) {
    const name = `statement-${month()}.csv`;
    self.disabled = true;
    try {
      save(await (await send("GET", `statement.csv${query(period())}`, { seconds: 600 })).blob(), name);
    } catch (error) {
      tell("The download failed", h("p", {}, error.status ? error.message : "The shop cannot be reached."));
    }
    self.disabled = false;
  }
  const head = title(
    "Statement",
    button("Download CSV", download),
    h("p.dim", {}, "The CSV has every entry of the month, between its opening and closing balances."),
  );
  const fields = [choice("Month", "month", month(), months), choice("Show", "show", view.query.show, SHOWN)];
  return { nodes: [head, filters(view, fields), body], load, seconds: 60 };
}
