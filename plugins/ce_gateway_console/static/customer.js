// One customer: its money, its terms, its keys and its entries.

import { change, download, get, getIfPresent } from "./api.js";
import { block, lift } from "./blocks.js";
import { ENTRIES, ENTRY_KINDS } from "./parts.js";
import { ask, confirm, edit, showKey } from "./widgets/dialogs.js";
import { badge, button, card, choice, code, facts, field, figure, h, link, region, title } from "./widgets/dom.js";
import { count, exactly, sum, usd } from "./widgets/format.js";
import { list, PAGE } from "./widgets/list.js";

// An amount from here up must be confirmed, and so must a debit that leaves a debt.
const LARGE_USD = 1000;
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

export const nameOf = (customer) => customer.name || customer.id;
export const showKeyOf = (customer) =>
  showKey(`The key of ${nameOf(customer)}`, customer.key, "It is not shown again.");

export function state(customer) {
  const faults = ["revoked", "stopped", "blocked"].filter((each) => customer[each]);
  return faults.length ? faults.map((each) => [badge("bad", each), " "]) : badge("good", "active");
}

export function customer(view) {
  const path = `customers/${view.id}`;
  let known;
  const head = region(draw);
  const keys = list(view, { name: "k", columns: keyColumns(() => known), search: "Key" });
  const period = () => ({ since: view.query.since, until: view.query.until });
  const entries = list(view, {
    columns: ENTRIES.filter(([name]) => name !== "Payer"),
    search: "Request id",
    fields: [
      field("From", "since", view.query.since, { type: "date" }),
      field("To", "until", view.query.until, { type: "date" }),
      choice("Show", "kind", view.query.kind, ENTRY_KINDS),
    ],
    none: "There is no entry.",
  });
  const spent = region((rows) => {
    const calls = count(rows.reduce((soFar, row) => soFar + row.calls, 0));
    return h(
      "p",
      {},
      "Spent in this period: ",
      h("b", {}, usd(sum(rows.map((row) => row.usd)))),
      `, on ${calls} calls.`,
    );
  });
  async function refresh() {
    known = await getIfPresent(path);
    head.show(known);
    rest.hidden = !known;
    if (!known) return;
    const asked = { payer: known.id, ...period() };
    const { q, next } = entries.asked();
    const [keyring, page, totals] = await Promise.all([
      get(`${path}/keys`),
      get("charges", { ...asked, kind: view.query.kind || "all", request_id: q, next, limit: PAGE }),
      get("earnings", { ...asked, by: "rail" }),
    ]);
    keys.showAll(keyring.keys);
    entries.show({ rows: page.charges, next: page.next });
    spent.show(totals.rows);
  }
  const statement = button("Statement as CSV", () => download(`${path}/statement.csv`, period(), "statement.csv"));
  const rest = h(
    "div",
    {},
    card(
      "Keys",
      keys,
      h(
        "p.actions",
        {},
        button("Add a key", () => addKey(known)),
      ),
    ),
    card("Entries", entries, spent, h("p.actions", {}, statement)),
  );
  return { nodes: [link("#/customers", "← Customers"), head, rest], refresh, seconds: 3 };
}

function draw(customer) {
  if (!customer) return title("There is no such customer");
  const [path, name] = [`customers/${customer.id}`, nameOf(customer)];
  const revoke = () =>
    confirm(`Revoke the keys of ${name}?`, "They stop working at once. The balance stays.", "Revoke", () =>
      change("DELETE", path).then(() => `The keys of ${name} are revoked.`),
    );
  const rekey = () =>
    confirm(`Make a new first key for ${name}?`, "The old one stops working at once.", "Make a new key", async () =>
      showKeyOf(await change("POST", `${path}/rekey`)),
    );
  const resume = () =>
    ask(`Let ${name} call again?`, h("p", {}, "A disputed payment has stopped its keys."), "Resume", () =>
      change("POST", `${path}/resume`).then(() => `${name} may call again.`),
    );
  const shown = (value) => (Array.isArray(value) ? value.join(", ") : value) || "None";
  const ofTerms = Object.entries(TERMS).map(([key, label]) => [label, h("bdi", {}, String(customer[key]) || "None")]);
  const ofLimits = Object.entries(LIMITS).map(([key, label]) => [label, shown(customer.limits[key])]);
  const terms = () => edit(`The terms of ${name}`, TERMS, customer, (edited) => change("PATCH", path, edited));
  const limits = () =>
    edit(`The limits of ${name}`, LIMITS, customer.limits, (edited) => change("POST", `${path}/limit`, edited));
  return [
    title(
      h("bdi", {}, name),
      button("Credit", () => move("credit", customer), "primary"),
      button("Debit", () => move("debit", customer)),
      button("New first key", rekey),
      button(customer.blocked ? "Lift the block" : "Block", () =>
        (customer.blocked ? lift : block)("payer", customer.id, name),
      ),
      !customer.revoked && h("span", { key: "revoke" }, button("Revoke", revoke)),
      customer.stopped && h("span", { key: "resume" }, button("Resume", resume)),
      h(
        "p.actions",
        {},
        h("span", {}, state(customer)),
        code(customer.id),
        link(`#/flows?q=${customer.id}`, "Its flows"),
        link(`#/earnings?payer=${customer.id}`, "Its use"),
      ),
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
      card("Terms", facts(ofTerms), h("p.actions", {}, button("Change name or terms", terms))),
      card("Limits", facts(ofLimits), h("p.actions", {}, button("Change limits", limits))),
    ),
  ];
}

// The amount is read back as it is understood, since "1.000" is a thousand to many.
export function amountFields(label, name, value, most = LARGE_USD) {
  const reading = h("p.dim", { "aria-live": "polite" });
  const box = h("input", { type: "checkbox" });
  const sure = h("label.check", { hidden: true }, box, "This is unusually large, and I mean it");
  function oninput({ target }) {
    const isAmount = /^\d+(\.\d{1,18})?$/.test(target.value.trim());
    reading.textContent = isAmount ? `That is ${exactly(sum([target.value.trim()]))}.` : "";
    box.required = Number(target.value) >= LARGE_USD || Number(target.value) > most;
    box.checked = false;
    sure.hidden = !box.required;
  }
  return [field(label, name, value, { inputmode: "decimal", required: true, oninput }), reading, sure];
}

function move(kind, customer) {
  const [name, verb] = [nameOf(customer), kind === "credit" ? "Add credit" : "Take back"];
  const body = [
    h("p", {}, `Its balance is ${exactly(customer.balance_usd)}.`),
    amountFields("Amount in USD", "usd", "", kind === "debit" ? Number(customer.balance_usd) : LARGE_USD),
    // With one reference for the dialog, sending it twice moves the money once.
    field("Reference", "reference", `console ${new Date().toISOString()}`, { required: true }),
  ];
  ask(`${kind === "credit" ? "Credit" : "Debit"} ${name}`, body, verb, async ({ usd, reference }) => {
    const done = await change("POST", `customers/${customer.id}/${kind}`, { usd: usd.trim(), reference });
    const now = `The balance of ${name} is ${exactly(done.balance_usd)}.`;
    return done[`${kind}ed`] ? now : `Nothing has changed, since that reference was used before. ${now}`;
  });
}

function keyColumns(owner) {
  const keyName = (key) => key.name || (key.first ? "The first key" : key.id);
  const subject = (key) => `“${keyName(key)}” of ${nameOf(owner())}`;
  const path = (key) => `customers/${owner().id}/keys/${key.id}`;
  const rotate = (key) =>
    confirm(`Rotate ${subject(key)}?`, "It stops working at once. The new one keeps its budget.", "Rotate", async () =>
      showKeyOf({ ...owner(), key: (await change("POST", `${path(key)}/rotate`)).key }),
    );
  const remove = (key) =>
    confirm(`Delete ${subject(key)}?`, "It stops working at once.", "Delete", () =>
      change("DELETE", path(key)).then(() => `Deleted ${subject(key)}.`),
    );
  const budget = (key) => key.budget_usd && [usd(key.budget_left_usd), ` of ${exactly(key.budget_usd)}`];
  return [
    ["Name", (key) => link(`#/earnings?payer=${owner().id}&key=${key.id}`, h("bdi", {}, keyName(key))), "wrap", "name"],
    ["Id", (key) => code(key.id)],
    ["Budget left", budget, "number", "budget_left_usd"],
    ["Expires", (key) => key.expires?.replace("T", " ").slice(0, 16) ?? "Never", "", "expires"],
    ["Models", (key) => key.models.join(", ") || "All", "wrap"],
    ["", (key) => [button("Rotate", () => rotate(key)), !key.first && button("Delete", () => remove(key))], "number"],
  ];
}

function addKey(customer) {
  const body = [
    field("Name", "name", "", { required: true }),
    field("Budget in USD", "budget_usd", "", { inputmode: "decimal", placeholder: "No limit" }),
    field("Last day, if any", "expires", "", { type: "date" }),
    field("Only these models", "models", "", { placeholder: "All" }),
  ];
  ask(`Add a key for ${nameOf(customer)}`, body, "Add", async ({ name, budget_usd, expires, models }) => {
    const asked = {
      name,
      budget_usd: budget_usd.trim() || null,
      expires: expires || null,
      models: models.match(/[^,\s][^,]*/g),
    };
    showKeyOf({ ...customer, key: (await change("POST", `customers/${customer.id}/keys`, asked)).key });
  });
}
