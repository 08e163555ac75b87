import { change, fill } from "./api.js";
import { amountFields, nameOf, showKeyOf, state } from "./customer.js";
import { ask } from "./widgets/dialogs.js";
import { button, card, code, empty, field, h, link, title } from "./widgets/dom.js";
import { usd } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const COLUMNS = [
  ["Name", (each) => link(`#/customers/${each.id}`, h("bdi", {}, nameOf(each))), "wrap", "name"],
  ["Id", (each) => code(each.id)],
  ["State", state],
  ["Since", (each) => each.created.slice(0, 10), "", "created"],
  ["Balance", (each) => usd(each.balance_usd), "number", "balance_usd"],
  ["Spent", (each) => usd(each.spent_usd), "number", "spent_usd"],
];

export function customers(view) {
  const none = "No customers yet. Add one to get its API key.";
  const rows = list(view, { columns: COLUMNS, search: "Name or id", order: "-created", none });
  const adding = button("Add customer", add, "primary");
  const off = empty("API keys are off. Add ", code("[customers]"), " to the configuration, and restart.");
  off.hidden = true;
  async function refresh() {
    off.hidden = Boolean(await fill(rows, "customers"));
    adding.hidden = rows.hidden = !off.hidden;
  }
  return { nodes: [title("Customers", adding), card(null, rows, off)], refresh, seconds: 3 };
}

function add() {
  const body = [
    field("Name", "name", "", { required: true }),
    amountFields("Opening credit in USD", "credit_usd", "0"),
  ];
  ask("Add a customer", body, "Add", async ({ name, credit_usd }) =>
    showKeyOf(await change("POST", "customers", { name, credit_usd: credit_usd.trim() })),
  );
}
