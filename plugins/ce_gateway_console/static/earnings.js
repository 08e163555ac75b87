import { download, get } from "./api.js";
import { tell } from "./widgets/dialogs.js";
import { button, card, choice, field, figure, filters, h, region, table, title } from "./widgets/dom.js";
import { count, day, sum, usd } from "./widgets/format.js";

const HEADINGS = { day: "Day", app: "App", payer: "Payer", model: "Model", runner: "Runner", key: "Key", rail: "Rail" };
const STANDING = {
  earned: "Earned",
  owed: "Owed to buyers",
  awaiting_settlement: "Awaiting settlement",
  received: "Received",
};
const MOST_ROWS = 500;
const NOTE =
  "Earned and received are for these days, in UTC; the other two are as of now. Earned is at the prices quoted, and the rest at today's rates.";

export function earnings(view) {
  const wanted = () => ({ by: view.query.by || "day", since: view.query.since ?? day(29), until: view.query.until });
  const save = (name, by) => () =>
    download("earnings.csv", { ...wanted(), ...by }, name).catch((error) =>
      tell("The download failed", h("p", {}, error.message)),
    );
  const body = region(draw);
  const fields = [
    choice("By", "by", wanted().by, HEADINGS),
    field("From", "since", wanted().since, { type: "date" }),
    field("To", "until", wanted().until, { type: "date" }),
  ];
  const head = title(
    "Earnings",
    button("Totals as CSV", save("earnings.csv")),
    button("Charges as CSV", save("charges.csv", { by: "" })),
  );
  async function refresh() {
    const asked = wanted();
    body.show(asked.by, await get("earnings", asked));
  }
  return { nodes: [head, filters(view, fields), body], refresh, seconds: 5 };
}

function draw(by, { rows, next, rails, rails_usd }) {
  const total = (name) =>
    rails_usd.some((rail) => rail[name] == null) ? "unknown" : usd(sum(rails_usd.map((rail) => rail[name])));
  const units = (rail, name) => rails.find((each) => each.rail === rail.rail)[name];
  const ofRail = Object.entries(STANDING).map(([name, heading]) => [
    heading,
    (rail) => usd(rail[name]) ?? `${units(rail, name)} units`,
    "number",
  ]);
  const sorted = by === "day" ? rows.toReversed() : rows.toSorted((a, b) => b.usd - a.usd);
  const columns = [
    [HEADINGS[by], (row) => row.payer_name ?? row[by]],
    ["Calls charged", (row) => count(row.calls), "number"],
    ["Not charged", (row) => count(row.uncharged), "number"],
    ["Earned", (row) => usd(row.usd), "number"],
  ];
  return [
    h(
      "div.figures",
      {},
      Object.entries(STANDING).map(([name, label]) => figure(label, total(name))),
    ),
    card(
      null,
      table(
        columns,
        sorted.slice(0, MOST_ROWS),
        "Nothing was charged on these days. Try a longer range.",
        (row) => row[by],
      ),
      (next || rows.length > MOST_ROWS) && h("p.dim", {}, "There are more rows. The CSV has them all."),
    ),
    rails.length > 0 &&
      card("By rail", table([["Rail", (rail) => rail.rail], ...ofRail], rails_usd), h("p.dim", {}, NOTE)),
  ];
}
