import { change, fill } from "./api.js";
import { ask, confirm } from "./widgets/dialogs.js";
import { button, card, choice, field, h, title } from "./widgets/dom.js";
import { when } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const EFFECT = "Its open requests are cut and new ones are refused, on every replica, until you lift the block.";

async function add(kind, value) {
  const done = await change("POST", "blocks", { [kind]: value });
  return `Blocked ${done.payer_name || done.value}.`;
}

export const block = (kind, value, name = value) => confirm(`Block ${name}?`, EFFECT, "Block", () => add(kind, value));

export const lift = (kind, value, name = value) =>
  ask(`Lift the block on ${name}?`, null, "Lift", async () => {
    await change("DELETE", `blocks?${new URLSearchParams({ [kind]: value })}`);
    return `Lifted the block on ${name}.`;
  });

function blockAnyone() {
  const body = [
    h("p", {}, EFFECT),
    choice("Kind", "kind", "payer", { payer: "Payer, by name, id or wallet", address: "Address or range" }),
    field("Who", "value", "", { required: true }),
  ];
  ask("Block a client", body, "Block", ({ kind, value }) => add(kind, value), "danger");
}

const nameOf = (each) => each.payer_name || each.value;
const COLUMNS = [
  ["Who", (each) => h("bdi", { title: each.value }, nameOf(each)), "wrap", "value"],
  ["Kind", (each) => each.kind, "", "kind"],
  ["Since (UTC)", (each) => when(each.since), "", "since"],
  ["", (each) => button("Lift", () => lift(each.kind, each.value, nameOf(each))), "number"],
];

export function blocks(view) {
  const rows = list(view, { columns: COLUMNS, keyOf: (each) => each.value, search: "Who", none: "Nobody is blocked." });
  const head = title("Blocks", button("Block a client", blockAnyone, "primary"));
  return { nodes: [head, card(null, rows)], refresh: () => fill(rows, "blocks"), seconds: 3 };
}
