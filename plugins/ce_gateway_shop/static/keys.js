// Signing in with a key, and managing the account's keys.

import { change, get, session } from "./api.js";
import { notice } from "./parts.js";
import { ask, confirm, showKey } from "./widgets/dialogs.js";
import { badge, button, card, code, field, h, link, region, table, title } from "./widgets/dom.js";
import { day, dollars, usd } from "./widgets/format.js";

const KEY = /sk-ce-[0-9a-f]{48}/;
const ONLY_ONCE = "It is shown only now. We keep no copy of it.";
const nameOf = (key) => key.name || (key.first ? "The first key" : key.id);

export function signIn(view) {
  const fault = h("p.bad", { role: "alert" });
  async function onsubmit(event) {
    event.preventDefault();
    const { secret, remember } = event.currentTarget.elements;
    const [key] = secret.value.match(KEY) ?? [];
    fault.textContent = key ? "" : "A key is sk-ce- and then 48 digits and letters. Check that you copied all of it.";
    if (!key) return;
    try {
      await get("account", {}, { key });
    } catch (error) {
      const unpaid = error.reason === "wrong_key" ? " A new key works once its payment has arrived." : "";
      fault.textContent = error.status ? error.message + unpaid : "The shop cannot be reached.";
      return;
    }
    session.signIn(key, remember.checked);
    view.go(location.hash.startsWith("#/sign-in") ? "balance" : null);
  }
  const form = h(
    "form.stack",
    { onsubmit },
    field("API key", "secret", "", { type: "password", required: true, autocomplete: "current-password" }),
    h("label.check", {}, h("input", { type: "checkbox", name: "remember" }), "Remember it on this device"),
    fault,
    h("button.primary", { type: "submit" }, "Sign in"),
  );
  const help = h(
    "p.dim",
    {},
    "Your key is your sign-in. If you have none, ",
    link("#/credit", "get one"),
    ". If you have lost it, ask the seller for a new one.",
  );
  const page = h(
    "div.narrow",
    {},
    title("Sign in"),
    view.notice && notice("warn", view.notice),
    card(null, form, help),
  );
  return { nodes: [page], load: async () => () => {} };
}

function budget(key) {
  if (key.budget_usd === null) return "No limit";
  return [usd(key.budget_left_usd), h("span.dim", {}, ` left of ${dollars(key.budget_usd)}`)];
}

function expiry({ expires }) {
  if (!expires) return "Never";
  return Date.parse(expires) <= Date.now() ? badge("bad", "expired") : expires.replace("T", " ").slice(0, 16);
}

const COLUMNS = [
  ["Name", (key) => h("b", {}, h("bdi", {}, nameOf(key))), "wrap"],
  ["Id", (key) => code(key.id)],
  ["Budget", budget],
  ["Expires", expiry],
  ["Models", (key) => key.models.join(", ") || "All"],
  ["", (key) => [button("Rotate", () => rotate(key)), !key.first && button("Delete", () => remove(key))], "number"],
];

export function keys() {
  const list = region((keys) => table(COLUMNS, keys));
  async function load() {
    const { keys } = await get("keys");
    return () => list.show(keys);
  }
  const about =
    "All keys spend one balance. Only the first can manage keys and read the statement, so give each program a key of its own.";
  return {
    nodes: [title("Keys", button("New key", add, "primary"), h("p.dim", {}, about)), card(null, list)],
    load,
    seconds: 10,
  };
}

function add() {
  const body = [
    field("Name", "name", "", { required: true, maxlength: 200 }),
    field("Budget in USD", "budget_usd", "", { type: "number", min: 0, step: "any", placeholder: "No limit" }),
    field("Last day, if any", "expires", "", { type: "date", min: day(0) }),
    field("Only these models, with commas between", "models", "", { placeholder: "All" }),
  ];
  ask("New key", body, "Create", async ({ name, budget_usd, expires, models }) => {
    const names = models.split(",").map((each) => each.trim());
    const asked = { name, budget_usd: budget_usd || null, expires: expires || null, models: names.filter(Boolean) };
    const made = await change("POST", "keys", asked);
    showKey(`Save the key “${made.name}”`, made.key, ONLY_ONCE);
  });
}

function rotate(key) {
  const text = "It stops working at once, and you get a new one with the same budget and limits.";
  confirm(`Rotate “${nameOf(key)}”?`, text, "Rotate", async () => {
    const made = await change("POST", `keys/${key.id}/rotate`);
    if (key.first) session.signIn(made.key, session.isRemembered);
    showKey(`Save the key “${nameOf(key)}”`, made.key, ONLY_ONCE);
  });
}

const remove = (key) =>
  confirm(`Delete “${nameOf(key)}”?`, "It stops working at once. Its charges stay in your statement.", "Delete", () =>
    change("DELETE", `keys/${key.id}`),
  );
