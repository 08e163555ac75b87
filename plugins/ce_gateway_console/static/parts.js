// Small things that several screens show.

import { bars } from "./widgets/charts.js";
import { badge, code, h, link } from "./widgets/dom.js";
import { count, dollars, query, sum, usd, when } from "./widgets/format.js";

const DAY_MS = 86_400_000;
const KINDS = { charge: "Call", refund: "Call refunded", opening: "Brought forward" };

export const capital = (text) => text && text[0].toUpperCase() + text.slice(1);
export const payerName = ({ payer, payer_name }) => payer_name || payer;

export function payer(row) {
  if (!row.payer) return null;
  const href = row.payer.startsWith("cus_") ? `#/customers/${row.payer}` : `#/earnings${query({ payer: row.payer })}`;
  return link(href, h("bdi", { title: payerName(row) }, payerName(row)));
}

export function status({ status, failed, state }) {
  const tone = failed ? (status >= 400 && status < 500 ? "warn" : "bad") : status < 400 ? "good" : "dim";
  const more = state === "open" ? badge("accent", "open") : failed && status < 400 && badge("bad", "broke off");
  return [status && badge(tone, status), " ", more];
}

// As it changes its payer's balance. An entry that was not quoted in dollars has only its rail's units.
function amount({ kind, usd: dollars, amount }) {
  if (!Number(dollars) && Number(amount)) return `${amount} units`;
  return usd(["charge", "debit", "transfer"].includes(kind) && Number(dollars) ? `-${dollars}` : dollars);
}

function detail({ model, app, usage, outcome, reference }) {
  const used = Object.entries(usage).map(([name, number]) => `${count(number)} ${name.replaceAll("_", " ")}`);
  return h("bdi", {}, [model || app, ...used, outcome !== "served" && outcome, reference].filter(Boolean).join(", "));
}

export const ENTRIES = [
  ["Time (UTC)", (row) => when(row.time)],
  ["Entry", (row) => KINDS[row.kind] ?? capital(row.kind)],
  ["Payer", payer, "wrap"],
  ["Request id", (row) => (row.request_id ? link(`#/flows/${row.request_id}`, code(row.request_id)) : null)],
  ["Detail", detail, "wrap"],
  ["To the balance", amount, "number"],
];

export const ENTRY_KINDS = {
  "": "Every entry",
  charge: "Calls",
  refund: "Refunds",
  credit: "Credits",
  debit: "Debits",
  payment: "Payments",
};

// `rows` are totals by day. A long period is drawn by month.
export function earningsChart(rows, since, until) {
  const [first, last] = [Date.parse(since || rows[0].day), Math.min(Date.parse(until) || Infinity, Date.now())];
  const width = last - first > 120 * DAY_MS ? 7 : 10;
  const groups = Map.groupBy(rows, (row) => row.day.slice(0, width));
  const labels = new Set();
  for (let time = first; time <= last; time += DAY_MS) labels.add(new Date(time).toISOString().slice(0, width));
  const list = [...labels.union(groups)].map((label) => {
    const earned = sum((groups.get(label) ?? []).map((row) => row.usd));
    return { label, hint: `${earned} USD`, parts: [["good", Math.max(earned, 0)]] };
  });
  return bars("Earnings", list, dollars);
}
