// Amounts come as decimal strings. They are added as integers, and rounded only to be shown.

import { h } from "./elements.js";

const PLACES = 18;

export function sum(amounts) {
  const total = amounts.reduce((soFar, text) => {
    const [whole, part = ""] = text.split(".");
    return soFar + BigInt(whole + part.padEnd(PLACES, "0"));
  }, 0n);
  const digits = (total < 0n ? -total : total).toString().padStart(PLACES + 1, "0");
  return `${total < 0n ? "-" : ""}${digits.slice(0, -PLACES)}.${digits.slice(-PLACES)}`.replace(/\.?0*$/, "");
}

export function dollars(text) {
  const isTiny = Number(text) !== 0 && Math.abs(text) < 0.01;
  // Cut off and not rounded, so that a balance shows that a small call has been taken from it.
  const digits = isTiny ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 4, roundingMode: "trunc" };
  return new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", ...digits }).format(text);
}

// For a price, which is never rounded.
export const exactly = (text) =>
  new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", maximumFractionDigits: PLACES }).format(text);

// A click, or Enter, shows the exact amount.
export function usd(text) {
  if (text == null) return null;
  const exact = `${text} USD`;
  const shown = dollars(text);
  if (Number(shown.replace(/[$,]/g, "")) === Number(text)) return h("span", {}, shown);
  const onclick = ({ currentTarget: self }) => self.replaceChildren(self.textContent === exact ? shown : exact);
  const onkeydown = (event) => event.key === "Enter" && onclick(event);
  return h("span", { key: text, "data-own": true, title: exact, onclick, onkeydown, tabindex: 0 }, shown);
}

export const count = (number) => number.toLocaleString("en-US");
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
export const clock = (time) => CLOCK.format(new Date(time));
export const when = (time) => `${time.slice(0, 10)} ${time.slice(11, 19)}`;
export const day = (daysAgo) => new Date(Date.now() - daysAgo * 86_400_000).toISOString().slice(0, 10);

export function duration(ms) {
  if (ms == null) return null;
  if (ms < 1000) return `${ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0)} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

// A URL's query, without the fields that are empty.
export function query(fields) {
  const text = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}
