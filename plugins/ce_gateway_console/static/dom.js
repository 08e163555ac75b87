// Every element is made here, and every string becomes a text node.

export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const card = (heading, ...children) => h("section.card", {}, heading && h("h2", {}, heading), children);
export const empty = (...text) => h("p.empty", {}, text);
export const code = (text) => h("code", {}, text);
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);
export const link = (href, ...text) => h("a", { href, "data-key": href }, text);
export const figure = (label, value) => card(null, h("span.dim", {}, label), h("b", {}, value));
export const title = (text, ...beside) => h("div.title", {}, h("h1", {}, text), beside);

// `key` tells it from its like in other rows, so that it keeps the focus when they are drawn again.
export const button = (text, onclick, key = "", tone = "") =>
  h(`button.${tone}`, { type: "button", onclick, "data-key": `button ${key || text}` }, text);

export const facts = (pairs) =>
  h(
    "dl",
    {},
    pairs.filter(([, value]) => value != null).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

// A column is [heading, cell(row), class].
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const head = columns.map(([name, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, name));
  const cells = (row) => columns.map(([, cell, kind = ""]) => h(`td.${kind}`, {}, cell(row) ?? "–"));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

// A part of a screen that is drawn again when its data changes. The focus and the scrolling stay.
export function region(draw) {
  const node = h("div", {}, empty("Loading…"));
  let drawn;
  node.show = (...data) => {
    const text = JSON.stringify(data);
    if (text === drawn) return;
    drawn = text;
    const focus = node.contains(document.activeElement) && document.activeElement.dataset.key;
    const scrolled = [...node.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
    node.replaceChildren(h("div", {}, draw(...data)));
    for (const [place, each] of node.querySelectorAll(".scroll").entries()) each.scrollLeft = scrolled[place] ?? 0;
    if (focus) node.querySelector(`[data-key="${CSS.escape(focus)}"]`)?.focus({ preventScroll: true });
  };
  return node;
}

export function field(label, name, value, attributes = {}) {
  return h("label", {}, label, h("input", { name, value, autocomplete: "off", ...attributes }));
}

export function choice(label, name, value, options) {
  const items = Object.entries(options).map(([key, text]) =>
    h("option", { value: key, selected: key === value }, text),
  );
  return h("label", {}, label, h("select", { name, "aria-label": label }, items));
}

// Its fields are kept in the page's address.
export function filters(view, ...fields) {
  const oninput = () => view.filter({ ...Object.fromEntries(new FormData(form)), next: "" });
  const form = h("form.filters", { oninput, onsubmit: (event) => event.preventDefault() }, fields);
  return form;
}

export function pager(view, next) {
  const first = view.query.next && button("First page", () => view.filter({ next: "" }));
  return (first || next) && h("p", {}, first || null, " ", next && button("Next page", () => view.filter({ next })));
}
