import { change, fill } from "./api.js";
import { payer, payerName } from "./parts.js";
import { confirm } from "./widgets/dialogs.js";
import { button, card, code, field, h, title } from "./widgets/dom.js";
import { duration } from "./widgets/format.js";
import { list } from "./widgets/list.js";

function stop(each) {
  const subject = `the session ${each.payer ? `of ${payerName(each)}` : each.id} on ${each.runner}`;
  confirm(`Stop ${subject}?`, `Its streams are cut. ${each.if_stopped}`, "Stop", async () => {
    await change("DELETE", `sessions/${each.id}`);
    return `Stopped ${subject}.`;
  });
}

const COLUMNS = [
  ["Session", (each) => code(each.id)],
  ["Runner", (each) => each.runner, "wrap", "runner"],
  ["Payer", payer, "wrap", "payer_name"],
  ["Rail", (each) => each.rail, "", "rail"],
  ["Open for", (each) => (each.seconds ? duration(each.seconds * 1000) : null), "number", "seconds"],
  ["Streams here", (each) => each.streams, "number", "streams"],
  ["", (each) => (each.isGone ? "ended" : button("Stop", () => stop(each))), "number"],
];

export function sessions(view) {
  const rows = list(view, {
    columns: COLUMNS,
    search: "Session, payer or rail",
    fields: field("Runner", "runner", view.query.runner),
    none: "No session is open.",
  });
  const about = h("p.dim", {}, "Every replica's sessions, and this replica's open calls.");
  const refresh = () => fill(rows, "sessions", { runner: view.query.runner?.trim() });
  return { nodes: [title("Sessions", about), card(null, rows)], refresh, seconds: 2 };
}
