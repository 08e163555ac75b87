import { change, get } from "./api.js";
import { ask } from "./widgets/dialogs.js";
import { badge, button, card, code, facts, h, region, table, title } from "./widgets/dom.js";
import { count, duration } from "./widgets/format.js";

const total = (plugin, name) => Object.values(plugin.hooks).reduce((sum, hook) => sum + hook[name], 0);
const isAtWork = (plugin) => plugin.is_file || total(plugin, "calls") > 0;

const COLUMNS = [
  ["Plugin", (row) => row.name && h("b", { title: row.origin }, row.name)],
  ["Hook", (row) => code(row.hook)],
  ["Calls", (row) => count(row.calls), "number"],
  ["Time in all", (row) => duration(row.seconds * 1000), "number"],
  ["Each", (row) => (row.calls ? duration((row.seconds * 1000) / row.calls) : null), "number"],
  ["Errors", (row) => (row.errors ? badge("bad", count(row.errors)) : "0"), "number"],
];

export function plugins() {
  const body = region(draw);
  const text = h(
    "p",
    {},
    "The configuration and plugin files are read again, and applied whole or not at all. Open streams go on.",
  );
  const reload = button(
    "Reload",
    () => ask("Reload this replica?", text, "Reload", () => change("POST", "reload")),
    "primary",
  );
  const head = title("Plugins", reload, h("p.dim", {}, "On this replica, since it started."));
  return { nodes: [head, body], refresh: async () => body.show(await get("plugins")), seconds: 3 };
}

function draw({ plugins, last_reload }) {
  const rows = plugins.filter(isAtWork).flatMap(({ name, origin, hooks, is_file }) =>
    Object.entries(hooks)
      .filter(([, totals]) => is_file || totals.calls)
      .map(([hook, totals], place) => ({ name: place ? "" : name, origin, hook, ...totals })),
  );
  const idle = plugins.filter((each) => !isAtWork(each)).map((each) => each.name);
  return [
    last_reload && card("Last reload", outcome(last_reload)),
    card(null, table(COLUMNS, rows, "No hook has been called yet. Add a plugin of your own with --plugin FILE.")),
    idle.length > 0 && card("Loaded, with no calls yet", h("span.dim", {}, idle.join(", "))),
  ];
}

function outcome({ time, changed, needs_restart, error }) {
  return facts([
    ["Result", error ? badge("bad", "Refused; the old set stays") : badge("good", "Applied")],
    ["When", new Date(time * 1000).toLocaleString()],
    error ? ["Cause", h("pre", {}, error)] : ["Changed", changed.join(", ") || "No setting"],
    ["Needs a restart", needs_restart.length ? h("span.warn", {}, needs_restart.join(", ")) : null],
  ]);
}
