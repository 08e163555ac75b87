// A table with a search, an order, a count and pages, all kept in the page's address.

import { button, field, filters, h, region, table } from "./dom.js";
import { count } from "./format.js";

export const PAGE = 50;

// `columns` are a table's, and a fourth item names the field that orders by one. `name` tells its part of the
// address from another list's. `show` takes {rows, count, next}, for what `asked()` says.
export function list(view, { name = "", columns, none, keyOf = (row) => row.id, search, order = "", fields = [] }) {
  const key = (part) => name + part;
  const asked = () => ({
    q: view.query[key("q")]?.trim(),
    order: view.query[key("order")] ?? order,
    next: view.query[key("next")],
    limit: PAGE,
  });
  const turn = (next) => view.filter({ [key("next")]: next });
  const note = h("span.dim", { role: "status" });
  let latest;
  let shown;
  let isPointedAt = false;
  let isPaused = false;

  function heading([label, cell, kind, by]) {
    if (!by) return [label, cell, kind];
    const now = asked().order;
    const other = now === by || (now !== `-${by}` && kind?.includes("number")) ? `-${by}` : by;
    const onclick = () => view.filter({ [key("order")]: other, [key("next")]: "" });
    const mark = { [by]: "↑", [`-${by}`]: "↓" }[now];
    return [label, cell, kind, h("button.order", { type: "button", onclick, "data-mark": mark }, label)];
  }

  const body = region(({ rows, count: total, next }, { q, next: from }) => [
    table(columns.map(heading), rows, q ? "Nothing matches." : next ? "None so far. Try the next page." : none, keyOf),
    h(
      "p.actions",
      {},
      total > 0 &&
        h("span.dim", {}, total > rows.length ? `${range(from, rows)} of ${count(total)}` : `${count(total)} in all`),
      from ? button("First page", () => turn("")) : null,
      from > PAGE && total != null ? button("Previous page", () => turn(String(from - PAGE))) : null,
      next ? button("Next page", () => turn(next)) : null,
    ),
  ]);
  const range = (from, rows) =>
    Number.isNaN(Number(from ?? 0))
      ? count(rows.length)
      : `${count(Number(from || 0) + 1)}–${count(Number(from || 0) + rows.length)}`;

  // Rows must not move from under the pointer, the keyboard or a selection. They go on changing in place.
  function draw() {
    if (!latest) return;
    const selection = getSelection();
    const isSelected = !selection.isCollapsed && body.contains(selection.anchorNode);
    const isInUse = isPointedAt || isSelected || body.querySelector("tbody :focus-visible");
    const isHeld = (isPaused || isInUse) && shown?.rows.length > 0 && shown.address === location.hash;
    const fresh = new Map(latest.rows.map((row) => [keyOf(row), row]));
    const kept = (row) => fresh.get(keyOf(row)) ?? { ...row, isGone: !latest.next };
    shown = isHeld ? { ...shown, rows: shown.rows.map(kept) } : { ...latest, address: location.hash };
    note.textContent = isHeld ? (isPaused ? "Paused" : "Paused while you are in the list") : "";
    body.show(shown, asked());
  }
  for (const type of ["pointerover", "pointerleave"]) {
    body.addEventListener(type, (event) => {
      isPointedAt = type === "pointerover" && event.pointerType === "mouse" && Boolean(event.target.closest("tbody"));
    });
  }

  const box = search && field(search, key("q"), view.query[key("q")], { type: "search" });
  const orders = columns.filter((each) => each[3]);
  // A phone shows no headings to click.
  const sorter =
    orders.length > 0 &&
    h(
      "label.on-phone",
      {},
      "Order",
      h(
        "select",
        {
          oninput: (event) => {
            event.stopPropagation();
            view.filter({ [key("order")]: event.target.value, [key("next")]: "" });
          },
        },
        h("option", { value: order }, "As usual"),
        orders.map(([label, , , by]) => [
          h("option", { value: by }, `${label} ↑`),
          h("option", { value: `-${by}` }, `${label} ↓`),
        ]),
      ),
    );
  const tools = filters(
    { filter: ({ next, ...typed }) => view.filter({ ...typed, [key("next")]: "" }) },
    box,
    fields,
    sorter,
  );
  const node = h("div.list", {}, tools, h("p.note", {}, note), body);
  return Object.assign(node, {
    asked,
    show(page) {
      // What the reader has just changed is shown at once.
      if (view.hasChanged) shown = null;
      latest = page;
      draw();
    },
    // For a short list that comes whole.
    showAll(all) {
      const { q = "", order, next } = asked();
      const [by, from] = [order.replace(/^-/, ""), Number(next) || 0];
      const found = all.filter((row) => Object.values(row).join("\n").toLowerCase().includes(q.toLowerCase()));
      const compare = (a, b) => a[by] - b[by] || String(a[by] ?? "").localeCompare(b[by] ?? "");
      if (by) found.sort((a, b) => (order === by ? compare(a, b) : compare(b, a)));
      const more = found.length > from + PAGE ? String(from + PAGE) : null;
      node.show({ rows: found.slice(from, from + PAGE), count: found.length, next: more });
    },
    pause(isOn) {
      isPaused = isOn;
      draw();
    },
  });
}
