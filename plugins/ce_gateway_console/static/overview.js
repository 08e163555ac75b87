import { get, query } from "./api.js";
import { bars } from "./widgets/charts.js";
import { badge, card, empty, figure, h, link, region, table, title } from "./widgets/dom.js";
import { clock, count, day, dollars, sum, usd } from "./widgets/format.js";

const DAYS = 30;
const BARS = 60;
const ADVICE = {
  upstream_unreachable: "Start the app, or correct its address.",
  runner_down: "Start the app, or correct its address.",
  upstream_timeout: "Look at the app, or raise proxy.response_header_timeout.",
  upstream_closed: "The app hung up. Look in its log.",
  upstream_denied: "Add the app's address to the grants. The log names it.",
  capacity_exhausted: "Raise the capacity, or add a runner.",
  unknown_runner: "Check on the Runners screen that it is registered and ready.",
  too_many_streams: "Raise proxy.max_streams, or the limit on open files.",
  store_unavailable: "Check the disk, or the connection to Valkey.",
  plugin_error: "The Plugins screen names the plugin, and the log has its traceback.",
  wrong_key: "A client has an old or mistyped key. Give it a new one, or block its address.",
  underpaid: "A payer's balance is too low. It must pay or be credited.",
  bad_credential: "A runner has the wrong secret. Compare it with bootstrap_secret_file.",
  session_ended: "Nothing, if it was meant to end. The cause says why it did.",
  blocked: "Nothing, unless the block should be lifted.",
  operator_cut: "Nothing: an operator cut it.",
};

export function overview() {
  const body = region(draw);
  const refresh = async () =>
    body.show(...(await Promise.all([get("traffic"), get("earnings", { since: day(DAYS - 1) })])));
  return { nodes: [title("Overview"), body], refresh, seconds: 3 };
}

function draw(traffic, { rows }) {
  const byDay = new Map(rows.map((row) => [row.day, row.usd]));
  const lastMinute = traffic.steps.slice(-60 / traffic.step).reduce((total, step) => total + step[1], 0);
  const days = Array.from({ length: DAYS }, (_, place) => {
    const label = day(DAYS - 1 - place);
    const earned = byDay.get(label) ?? "0";
    return { label, hint: `${earned} USD`, parts: [["good", Number(earned)]] };
  });
  const faults = Object.entries(traffic.faults).map(([name, text]) => h("p.bad", {}, h("b", {}, `${name}: `), text));
  return [
    faults.length > 0 && card("Not ready", faults),
    h(
      "div.figures",
      {},
      figure("Earned today (UTC)", usd(byDay.get(day(0)) ?? "0")),
      figure(`Earned in ${DAYS} days`, usd(sum([...byDay.values()]))),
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
          ? bars("Earnings by day", days, dollars)
          : empty("Nothing earned yet. Set a price and a rail, and paid calls show here."),
      ),
      card("Requests a second", trafficChart(traffic)),
    ),
    card("Failing in the last 15 minutes", failures(traffic.failures)),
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

function failures(list) {
  const all = (each) => `#/flows${query({ status: each.reason ? "failed" : each.status, q: each.reason })}`;
  return table(
    [
      ["Status", (each) => badge(each.status >= 400 && each.status < 500 ? "warn" : "bad", each.status)],
      [
        "Cause",
        (each) => link(`#/flows/${each.latest}`, each.message ?? each.reason ?? "The app's own answer"),
        "wrap",
      ],
      ["Runner", (each) => each.runner],
      ["Count", (each) => link(all(each), count(each.count)), "number"],
      [
        "What to do",
        (each) =>
          ADVICE[each.reason] ??
          (each.reason ? "Open the latest flow to see who sent it." : "Look in the app's log for the request id."),
        "wrap",
      ],
    ],
    list,
    "Nothing is failing.",
    (each) => [each.status, each.reason, each.runner].join(),
  );
}
