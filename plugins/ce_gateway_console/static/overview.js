import { change, fill, get } from "./api.js";
import { capital, earningsChart, payer, payerName } from "./parts.js";
import { bars } from "./widgets/charts.js";
import { ask } from "./widgets/dialogs.js";
import { badge, button, card, empty, field, figure, h, link, region, title } from "./widgets/dom.js";
import { clock, count, day, duration, query, sum, usd } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const DAYS = 30;
const BARS = 60;
const SUBJECTS = { x402: "An x402 payment", card: "A card payment" };

const CONCERNS = [
  ["What", subject, "wrap", "subject"],
  ["Payer", payer, "wrap", "payer_name"],
  ["Trouble", (each) => capital(each.what), "wrap.long"],
  ["What to do", (each) => each.advice, "wrap"],
  ["", action, "number"],
];

// "-" asks for flows that have none, so that the link shows these and no others.
const itsFlows = ({ status, reason, runner }) =>
  `#/flows${query({ status, reason: reason ?? "-", runner: runner ?? "-" })}`;
const FAILURES = [
  ["Status", (each) => badge(each.over ? "dim" : each.fault === "client" ? "warn" : "bad", each.status), "", "status"],
  ["Cause", (each) => link(`#/flows/${each.latest}`, capital(each.message ?? each.reason)), "wrap", "message"],
  ["Runner", (each) => each.runner, "wrap", "runner"],
  ["Count", (each) => link(itsFlows(each), count(each.count)), "number", "count"],
  [
    "Last",
    (each) => (each.seconds_ago < 5 ? "just now" : `${duration(each.seconds_ago * 1000)} ago`),
    "number",
    "seconds_ago",
  ],
  ["What to do", (each) => each.advice, "wrap"],
];

export function overview(view) {
  const keyOf = (each) => `${each.kind} ${each.subject}`;
  const concerns = list(view, { name: "a", columns: CONCERNS, keyOf, search: "Search", none: "Nothing needs you." });
  const failures = list(view, {
    name: "f",
    columns: FAILURES,
    keyOf: itsFlows,
    search: "Cause or runner",
    none: "No request has failed.",
  });
  const attention = card("Needs a person", concerns);
  attention.hidden = true;
  const body = region(draw);
  async function refresh() {
    const [traffic, { rows }, page] = await Promise.all([
      get("traffic"),
      get("earnings", { since: day(DAYS - 1) }),
      fill(concerns, "attention"),
    ]);
    attention.hidden = !page.count && !concerns.asked().q;
    body.show(traffic, rows);
    failures.showAll(traffic.failures);
  }
  return {
    nodes: [title("Overview"), attention, body, card("Failures in the last 15 minutes", failures)],
    refresh,
    seconds: 3,
  };
}

function subject({ kind, subject }) {
  const screen = { runner: "runners", plugin: "plugins" }[kind];
  return screen
    ? link(`#/${screen}${query({ q: subject })}`, `${capital(kind)} ${subject}`)
    : (SUBJECTS[kind] ?? capital(subject));
}

function action(each) {
  const id = encodeURIComponent(each.subject);
  const text = h("p", {}, each.what);
  function resolve() {
    const body = [text, field("Transaction, or nothing if no money came", "transaction", "")];
    ask(`Resolve the payment of ${payerName(each)}`, body, "Resolve", async ({ transaction }) => {
      await change("POST", `x402/unknown/${id}`, { transaction: transaction.trim() || null });
      return transaction.trim() ? `${payerName(each)} has been credited.` : "The payment is taken as never made.";
    });
  }
  const review = () =>
    ask(`Have you dealt with the payment of ${payerName(each)}?`, text, "Mark as reviewed", async () => {
      await change("POST", `stripe/payments/${id}/reviewed`);
      return "The payment is marked as reviewed.";
    });
  return { x402: button("Resolve", resolve), card: button("Reviewed", review) }[each.kind] ?? "";
}

function draw(traffic, rows) {
  const lastMinute = traffic.steps.slice(-60 / traffic.step).reduce((total, step) => total + step[1], 0);
  const faults = Object.entries(traffic.faults).map(([name, text]) => h("p.bad", {}, h("b", {}, `${name}: `), text));
  return [
    faults.length > 0 && card("Not working now", faults),
    h(
      "div.figures",
      {},
      figure("Earned today (UTC)", usd(rows.find((row) => row.day === day(0))?.usd ?? "0")),
      figure(`Earned in ${DAYS} days`, usd(sum(rows.map((row) => row.usd)))),
      figure("Requests, last minute", count(lastMinute)),
      figure("Open now", count(traffic.open)),
    ),
    traffic.has_replicas &&
      h("p.dim", {}, "Earnings are those of all replicas. Traffic and failures are this replica's."),
    h(
      "div.columns",
      {},
      card(
        "Earnings by day",
        rows.length
          ? earningsChart(rows, day(DAYS - 1))
          : empty("Nothing earned yet. Set a price and a rail, and paid calls show here."),
      ),
      card("Requests a second", trafficChart(traffic)),
    ),
  ];
}

function trafficChart({ steps, step }) {
  if (!steps.some(([, requests]) => requests))
    return empty("No requests yet. Send one, and it shows here within seconds.");
  const width = Math.ceil(steps.length / BARS);
  const list = Array.from({ length: BARS }, (_, place) => {
    const past = steps.length - (BARS - 1 - place) * width;
    const within = steps.slice(Math.max(past - width, 0), Math.max(past, 0));
    const [all, refused, errors] = [1, 2, 3].map((column) => within.reduce((total, each) => total + each[column], 0));
    const parts = Object.entries({ accent: all - refused - errors, warn: refused, bad: errors });
    return {
      label: clock((steps.at(-1)[0] - (steps.length - past) * step) * 1000),
      hint: `${all} requests, ${refused} refused, ${errors} errors`,
      parts: parts.map(([tone, number]) => [tone, number / (width * step)]),
    };
  });
  const key = [badge("accent", "served"), " ", badge("warn", "refused"), " ", badge("bad", "errors")];
  return [bars("Requests a second", list, (rate) => count(Number(rate.toPrecision(2)))), h("div.number", {}, key)];
}
