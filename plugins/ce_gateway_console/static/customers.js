import { change, get, getIfPresent } from "./api.js";
import { ask, confirm, showKey, tell } from "./widgets/dialogs.js";
import {
  badge,
  button,
  card,
  code,
  empty,
  facts,
  field,
  figure,
  filters,
  h,
  link,
  pager,
  region,
  table,
  title,
} from "./widgets/dom.js";
import { count, day, usd } from "./widgets/format.js";

const LIMITS = {
  requests_per_minute: "Requests a minute",
  calls_at_once: "Calls at once",
  apps: "Only these apps",
  models: "Only these models",
};
const TERMS = {
  name: "Name",
  discount_percent: "Discount in percent",
  credit_limit_usd: "Credit limit in USD",
  priority: "Priority",
};
const shown = (limit) => (Array.isArray(limit) ? limit.join(", ") : String(limit || ""));
const state = ({ revoked, stopped }) =>
  revoked || stopped ? badge("bad", revoked ? "revoked" : "stopped") : badge("good", "active");

export const customers = (view) => (view.id ? one(view.id) : all(view));

function all(view) {
  const columns = [
    ["Name", (each) => link(`#/customers/${each.id}`, each.name || each.id)],
    ["Id", (each) => code(each.id)],
    ["State", state],
    ["Balance", (each) => usd(each.balance_usd), "number"],
    ["Spent", (each) => usd(each.spent_usd), "number"],
  ];
  const adding = button("Add customer", add, "primary");
  const list = region((page) => {
    adding.hidden = !page;
    if (!page) return empty("API keys are off. Add ", code("[customers]"), " to the configuration, and restart.");
    return [
      table(
        columns,
        page.customers,
        view.query.q ? "No customer matches." : "No customers yet. Add one to get its API key.",
      ),
      pager(view, page.next),
    ];
  });
  const refresh = async () => list.show(await getIfPresent("customers", { q: view.query.q, next: view.query.next }));
  const search = filters(view, field("Name or id", "q", view.query.q, { type: "search" }));
  return { nodes: [title("Customers", adding), search, card(null, list)], refresh, seconds: 3 };
}

function add() {
  const body = [
    field("Name", "name", "", { required: true }),
    field("Opening credit in USD", "credit_usd", "0", { inputmode: "decimal", required: true }),
  ];
  ask("Add a customer", body, "Add", async (given) =>
    showKeyOf(await change("POST", "customers", { name: given.name.trim(), credit_usd: given.credit_usd.trim() })),
  );
}

const showKeyOf = ({ id, name, key }) => showKey(`The key of ${name || id}`, key, "It is not shown again.");

function one(id) {
  const body = region(drawOne);
  async function refresh() {
    const customer = await getIfPresent(`customers/${encodeURIComponent(id)}`);
    body.show(customer, customer && (await get("earnings", { payer: customer.id, since: day(29) })).rows);
  }
  return { nodes: [link("#/customers", "← Customers"), body], refresh, seconds: 3 };
}

function drawOne(customer, days) {
  if (!customer) return card(null, empty("There is no such customer."));
  const path = `customers/${customer.id}`;
  const name = customer.name || customer.id;
  const revoke = () =>
    confirm(`Revoke the keys of ${name}?`, "They stop working at once. The balance stays.", "Revoke", () =>
      change("DELETE", path),
    );
  const rekey = () =>
    confirm(`Make a new first key for ${name}?`, "The old one stops working at once.", "Make a new key", async () =>
      showKeyOf(await change("POST", `${path}/rekey`)),
    );
  const limits = Object.entries(customer.limits).filter(([, value]) => shown(value));
  const usage = [
    ["Day", (row) => row.day],
    ["Calls charged", (row) => count(row.calls), "number"],
    ["Spent", (row) => usd(row.usd), "number"],
  ];
  return [
    title(
      name,
      button("Credit", () => credit(path), "primary"),
      button("Limit", () => limit(path, customer.limits)),
      button("Terms", () => terms(path, customer)),
      button("New key", rekey),
      !customer.revoked && button("Revoke", revoke),
      h("p", {}, state(customer), " ", code(customer.id), " ", link(`#/flows?q=${customer.id}`, "Its flows")),
    ),
    h(
      "div.figures",
      {},
      figure("Balance", usd(customer.balance_usd)),
      figure("Held for open calls", usd(customer.held_usd)),
      figure("Spent", usd(customer.spent_usd)),
    ),
    h(
      "div.columns",
      {},
      card(
        "Usage in 30 days",
        table(usage, days.toReversed(), "No calls yet.", (row) => row.day),
      ),
      card(
        "Limits",
        limits.length
          ? facts(limits.map(([name, value]) => [LIMITS[name] ?? name, shown(value)]))
          : empty("None but its balance."),
      ),
    ),
  ];
}

function credit(path) {
  // With one reference for the dialog, sending it twice credits once.
  const reference = `console ${new Date().toISOString()}`;
  const body = [
    field("Amount in USD", "usd", "", { inputmode: "decimal", required: true }),
    field("Reference", "reference", reference, { required: true }),
  ];
  ask("Add credit", body, "Add credit", async (given) => {
    const { credited } = await change("POST", `${path}/credit`, {
      usd: given.usd.trim(),
      reference: given.reference.trim(),
    });
    if (!credited) tell("Nothing was added", h("p", {}, "That reference has been credited already."));
  });
}

function terms(path, customer) {
  const body = Object.entries(TERMS).map(([name, label]) => field(label, name, customer[name]));
  ask(`The terms of ${customer.name || customer.id}`, body, "Save", (given) => {
    const edited = Object.entries(given).filter(([name, text]) => text !== String(customer[name]));
    const typed = edited.map(([name, text]) => [name, name === "priority" ? Number(text) : text]);
    return change("PATCH", path, Object.fromEntries(typed));
  });
}

function limit(path, now) {
  const body = Object.entries(LIMITS).map(([name, label]) =>
    field(label, name, shown(now[name]), {
      placeholder: "No limit",
      pattern: Array.isArray(now[name]) ? null : "[0-9]*",
    }),
  );
  const typed = ([name, text]) => [
    name,
    Array.isArray(now[name])
      ? text
          .split(",")
          .map((each) => each.trim())
          .filter(Boolean)
      : Number(text),
  ];
  ask("Set limits", body, "Save", (given) =>
    change("POST", `${path}/limit`, Object.fromEntries(Object.entries(given).map(typed))),
  );
}
