import { change, get } from "./api.js";
import { ask } from "./widgets/dialogs.js";
import { badge, button, card, code, facts, h, region, title } from "./widgets/dom.js";
import { clock, count, duration } from "./widgets/format.js";
import { list } from "./widgets/list.js";

const RELOADING =
  "The configuration and plugin files are read again, and applied whole or not at all. Open streams go on.";

const COLUMNS = [
  ["Plugin", (row) => h("b", { title: row.origin }, row.name), "wrap", "name"],
  ["Hook", (row) => code(row.hook), "", "hook"],
  ["Calls", (row) => count(row.calls), "number", "calls"],
  ["Time in all", (row) => duration(row.seconds * 1000), "number", "seconds"],
  ["Each", (row) => (row.calls ? duration((row.seconds * 1000) / row.calls) : null), "number"],
  ["Errors", (row) => (row.errors ? badge("bad", count(row.errors)) : "0"), "number", "errors"],
  ["Last error", ({ last_error: last }) => last && `${clock(last.time * 1000)} ${last.message}`, "wrap.long"],
];

export function plugins(view) {
  const rows = list(view, {
    columns: COLUMNS,
    keyOf: (row) => `${row.name} ${row.hook}`,
    order: "-errors",
    search: "Plugin or hook",
    none: "No hook has been called yet. Add a plugin of your own with --plugin FILE.",
  });
  const last = region((outcome) => outcome && card("Last reload", reloaded(outcome)));
  async function refresh() {
    const { plugins, last_reload } = await get("plugins");
    last.show(last_reload);
    const hooksOf = ({ hooks, ...plugin }) =>
      Object.entries(hooks).map(([hook, totals]) => ({ ...plugin, hook, ...totals }));
    rows.showAll(plugins.flatMap(hooksOf).filter((row) => row.is_file || row.calls));
  }
  const reload = () =>
    ask("Reload this replica?", h("p", {}, RELOADING), "Reload", async () => {
      const { changed } = await change("POST", "reload");
      return `Reloaded. ${changed.length ? `Changed: ${changed.slice(0, 10).join(", ")}.` : "Nothing has changed."}`;
    });
  const about = h("p.dim", {}, "On this replica. Errors are those since the plugin was last loaded.");
  return {
    nodes: [title("Plugins", button("Reload", reload, "primary"), about), last, card(null, rows)],
    refresh,
    seconds: 3,
  };
}

function reloaded({ time, changed, needs_restart, error }) {
  return facts([
    ["Result", error ? badge("bad", "Refused; the old set stays") : badge("good", "Applied")],
    ["When", new Date(time * 1000).toLocaleString()],
    error ? ["Cause", h("pre", {}, error)] : ["Changed", changed.join(", ") || "No setting"],
    ["Needs a restart", needs_restart.length ? h("span.warn", {}, needs_restart.join(", ")) : null],
  ]);
}
