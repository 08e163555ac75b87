import { download, get } from "./api.js";
import { ENTRIES, ENTRY_KINDS, earningsChart, payer } from "./parts.js";
import { button, card, choice, field, figure, filters, h, link, region, table, title } from "./widgets/dom.js";
import { count, day, query, sum, usd } from "./widgets/format.js";
import { list, PAGE } from "./widgets/list.js";

const FILTERS = { payer: "Payer", app: "App", model: "Model", runner: "Runner", key: "Key" };
const HEADINGS = { day: "Day", ...FILTERS, rail: "Rail" };
const STANDING = {
  earned: "Earned",
  owed: "Owed to buyers",
  awaiting_settlement: "Awaiting settlement",
  received: "Received",
};
const NOTE =
  "Earned and received are for these days, in UTC; the other two are as of now. Earned is at the prices quoted, and the rest at today's rates.";

export function earnings(view) {
  const by = Object.hasOwn(HEADINGS, view.query.by) || view.query.by === "entry" ? view.query.by : "day";
  const selected = () => ({
    since: view.query.since ?? day(29),
    until: view.query.until,
    ...Object.fromEntries(Object.keys(FILTERS).map((name) => [name, view.query[name]?.trim()])),
  });
  const address = (changes) => `#/earnings${query({ ...selected(), ...changes })}${selected().since ? "" : "&since="}`;
  // A key is shown with its payer, since its id alone says little.
  const grouped = by === "key" ? "payer,key" : by;
  const rows = by === "entry" ? entryList(view) : totalList(view, by, address);
  const summary = region(drawSummary);
  const rails = region(drawRails);
  const tabs = region(() =>
    h(
      "nav.tabs",
      { "aria-label": "Headings" },
      Object.entries({ ...HEADINGS, entry: "Every entry" }).map(([key, text]) =>
        h(
          "a",
          { href: address({ by: key }), "aria-current": key === by && "page" },
          key === "entry" ? text : `By ${key}`,
        ),
      ),
    ),
  );
  async function refresh() {
    const asked = selected();
    const ofEntries = { ...asked, kind: view.query.kind || "all", next: view.query.next, limit: PAGE };
    const [days, page] = await Promise.all([
      get("earnings", asked),
      by === "entry"
        ? get("charges", { ...ofEntries, request_id: rows.asked().q })
        : get("earnings", { ...asked, ...rows.asked(), by: grouped }),
    ]);
    summary.show(days, asked);
    tabs.show(asked);
    rows.show({ ...page, rows: page.charges ?? page.rows });
    rails.show(days, asked);
  }
  const first = selected();
  const fields = [
    field("From", "since", first.since, { type: "date" }),
    field("To", "until", first.until, { type: "date" }),
    Object.entries(FILTERS).map(([name, label]) => field(label, name, first[name], { size: 9 })),
  ];
  const head = title(
    "Earnings",
    by !== "entry" &&
      button("Totals as CSV", () => download("earnings.csv", { ...selected(), by: grouped }, "earnings.csv")),
    button("Charges as CSV", () => download("earnings.csv", selected(), "charges.csv")),
  );
  return { nodes: [head, filters(view, fields), summary, card(null, tabs, rows), rails], refresh, seconds: 5 };
}

function totalList(view, by, address) {
  const narrowed = (row) =>
    row[by] && by in FILTERS ? link(address({ [by]: row[by], by: "day" }), row[by]) : row[by] || "None";
  const columns = [
    by !== "payer" && [HEADINGS[by], narrowed, "wrap", by],
    (by === "payer" || by === "key") && ["Payer", payer, "wrap", "payer_name"],
    ["Calls charged", (row) => count(row.calls), "number", "calls"],
    ["Not charged", (row) => count(row.uncharged), "number", "uncharged"],
    ["Earned", (row) => usd(row.usd), "number", "usd"],
  ];
  return list(view, {
    columns: columns.filter(Boolean),
    keyOf: (row) => `${row.payer} ${row[by]}`,
    order: by === "day" ? "-day" : "-usd",
    search: "Search",
    none: "Nothing was charged. Try more days, or fewer filters.",
  });
}

const entryList = (view) =>
  list(view, {
    columns: ENTRIES,
    search: "Request id",
    fields: choice("Show", "kind", view.query.kind, ENTRY_KINDS),
    none: "There is no entry. Try more days, or fewer filters.",
  });

// Balances and settlements belong to a payer, and to no app, model, runner or key.
const isOfWork = ({ app, model, runner, key }) => Boolean(app || model || runner || key);

function drawSummary({ rows, rails_usd }, asked) {
  const total = (name) =>
    rails_usd.some((rail) => rail[name] == null) ? "unknown" : usd(sum(rails_usd.map((rail) => rail[name])));
  const figures = isOfWork(asked)
    ? [
        figure("Earned", total("earned")),
        figure("Calls charged", count(rows.reduce((soFar, row) => soFar + row.calls, 0))),
      ]
    : Object.entries(STANDING).map(([name, label]) => figure(label, total(name)));
  return [h("div.figures", {}, figures), rows.length > 0 && card(null, earningsChart(rows, asked.since, asked.until))];
}

function drawRails({ rails, rails_usd }, asked) {
  const units = (rail, name) => rails.find((each) => each.rail === rail.rail)[name];
  const columns = Object.entries(STANDING).map(([name, heading]) => [
    heading,
    (rail) => usd(rail[name]) ?? `${units(rail, name)} units`,
    "number",
  ]);
  if (!rails.length || isOfWork(asked)) return null;
  const byRail = table([["Rail", (rail) => rail.rail], ...columns], rails_usd, "", (rail) => rail.rail);
  return card("By rail", byRail, h("p.dim", {}, NOTE));
}
