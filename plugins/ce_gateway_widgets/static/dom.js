// The pieces that screens are made of.

import { h, update } from "./elements.js";

export { h };

export const card = (heading, ...children) =>
  h("section.card", { key: heading }, heading && h("h2", {}, heading), children);
export const empty = (...text) => h("p.empty", {}, text);
export const code = (text) => h("code", {}, text);
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);
export const link = (href, ...text) => h("a", { href }, text);
export const figure = (label, value) => card(null, h("span.dim", {}, label), h("b", {}, value));
export const title = (text, ...beside) => h("div.title", {}, h("h1", {}, text), beside);

export const button = (text, onclick, tone = "") => h(`button.${tone}`, { type: "button", onclick, key: text }, text);

export function copyButton(label, text, tone = "") {
  async function onclick({ currentTarget: self }) {
    self.textContent = (await copy(text, self)) ? "Copied" : "Not copied";
    setTimeout(() => self.replaceChildren(label), 2000);
  }
  return h(`button.${tone}`, { type: "button", onclick, key: "copy", "data-own": true, "aria-live": "polite" }, label);
}

// Only a secure page has `navigator.clipboard`.
async function copy(text, beside) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  const box = h("textarea", {}, text);
  beside.after(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  beside.focus();
  return isCopied;
}

export const facts = (pairs) =>
  h(
    "dl",
    {},
    pairs.filter(([, value]) => value != null).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

// A column is [heading, cell(row), class]. A row keeps its elements for as long as it has the same `keyOf(row)`.
export function table(columns, rows, whenEmpty, keyOf = (row) => row.id) {
  if (!rows.length) return empty(whenEmpty);
  const head = columns.map(([name, , kind = "", shown = name]) => h(`th.${kind}`, { scope: "col" }, shown));
  const cells = (row) =>
    columns.map(([name, cell, kind = ""]) => h(`td.${kind}`, { "data-label": name }, h("div", {}, cell(row) ?? "–")));
  const body = rows.map((row) => h(row.isGone ? "tr.gone" : "tr", { key: keyOf(row) }, cells(row)));
  const shape = columns.length > 3 ? "table.wide" : "table";
  return h("div.scroll", {}, h(shape, {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

// A part of a screen that follows its data, in place.
export function region(draw) {
  const node = h("div.region", {}, h("p.empty.loading", { role: "status" }, "Loading…"));
  let drawn;
  node.show = (...data) => {
    const text = JSON.stringify(data);
    if (text !== drawn) update(node, h("div", {}, draw(...data)));
    drawn = text;
  };
  return node;
}

export function field(label, name, value, attributes = {}) {
  return h("label", { key: name }, label, h("input", { name, value, autocomplete: "off", ...attributes }));
}

export function choice(label, name, value, options) {
  const items = Object.entries(options).map(([key, text]) =>
    h("option", { key, value: key, selected: key === value }, text),
  );
  return h("label", { key: name }, label, h("select", { name, "aria-label": label }, items));
}

// Its fields are kept in the page's address.
export function filters(view, ...fields) {
  // A date that cannot be, such as 31 November, reads as empty. It must not pass for "any day".
  const typed = (each) => [each.name, each.validity.badInput ? "invalid" : each.value];
  function oninput({ currentTarget: form }) {
    view.filter({ ...Object.fromEntries([...form.elements].filter((each) => each.name).map(typed)), next: "" });
  }
  // Such a date fires no input event if the field was empty before.
  const onkeyup = (event) => event.target.type === "date" && oninput(event);
  return h("form.filters", { oninput, onkeyup, onsubmit: (event) => event.preventDefault() }, fields);
}

export function pager(view, next) {
  const first = view.query.next && button("First page", () => view.filter({ next: "" }));
  const following = next && button("Next page", () => view.filter({ next }));
  return first || following ? h("p.actions", {}, first || null, following || null) : null;
}

// A refusal as a sentence. If it starts with the name of a field in `scope`, it gets the labels of those it names.
export function sentence(message, scope = null) {
  const labels = new Map(
    [...(scope?.querySelectorAll("label > [name]") ?? [])].map((each) => [each.name, each.parentNode.firstChild.data]),
  );
  const isOfField = labels.has(message.match(/^\w+/)?.[0]);
  const text = isOfField ? message.replace(/^\w+|\w+$/g, (word) => labels.get(word) ?? word) : message;
  return text.replace(/^(?!\w*[_.:/]).(?=\w* )/, (letter) => letter.toUpperCase()).replace(/[^.?]$/, "$&.");
}
