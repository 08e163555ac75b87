// Small things that several screens show.

import { bars } from "./widgets/charts.js";
import { copyButton, empty, h, link } from "./widgets/dom.js";
import { count, day, dollars } from "./widgets/format.js";

export const notice = (tone, ...text) => h(`p.notice.${tone}`, { key: tone, role: "status" }, h("span", {}, text));
export const keyName = ({ key, key_name }) => key_name || key || null;

export const snippet = (text) =>
  h("div.snippet", {}, h("pre", { tabindex: 0 }, h("code", {}, text)), copyButton("Copy", text));

// For a POSIX shell.
export const quoted = (text) => (/^[\w/:.@%+=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

export function contact(seller) {
  const text = seller?.contact;
  if (!text) return null;
  if (/^https?:\/\/\S+$/.test(text)) return link(text, text);
  return /^[^\s@?]+@[^\s@?]+$/.test(text) ? link(`mailto:${text}`, text) : h("span", {}, text);
}

export function spendingChart(rows, days) {
  if (!rows.some((row) => row.calls)) return empty(`Nothing was charged in the last ${days} days.`);
  const byDay = new Map(rows.map((row) => [row.day, row]));
  const list = Array.from({ length: days }, (_, place) => {
    const label = day(days - 1 - place);
    const { usd = "0", calls = 0 } = byDay.get(label) ?? {};
    return { label, hint: `${dollars(usd)} for ${count(calls)} calls`, parts: [["accent", Math.max(usd, 0)]] };
  });
  return bars("Spending by day", list, dollars);
}
