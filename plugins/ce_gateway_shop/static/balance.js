// What is left, and how long it will last.

import { get } from "./api.js";
import { notice, spendingChart } from "./parts.js";
import { card, code, facts, figure, h, link, region, title } from "./widgets/dom.js";
import { count, day, dollars, sum, usd } from "./widgets/format.js";

const DAYS = 30;
const PACE_DAYS = 7;
const LOW_DAYS = 3;
const LOW_USD = 1;

export function balance(view) {
  const body = region(draw);
  const hasJustPaid = Boolean(view.query.paid);
  if (hasJustPaid) history.replaceState(null, "", "#/balance");
  async function load(account) {
    const { rows } = await get("usage", { since: day(DAYS - 1) });
    return () => body.show(account, rows, hasJustPaid);
  }
  return { nodes: [title("Balance"), body], load, seconds: 5 };
}

// The pace is that of the last week, or of the days since the first call if those are fewer.
function daysLeft(left, rows) {
  const since = day(PACE_DAYS - 1);
  const spent = Number(sum(rows.filter((row) => row.day >= since).map((row) => row.usd)));
  const days = (Date.now() - Math.max(Date.parse(since), Date.parse(rows[0]?.day))) / 86_400_000;
  return spent > 0 ? (left / spent) * Math.max(days, 1) : null;
}

function inWords(days) {
  if (days === null) return "–";
  if (days < 1) return "Under a day";
  if (days > 365) return "Over a year";
  return `About ${Math.round(days)} ${Math.round(days) === 1 ? "day" : "days"}`;
}

function draw(account, rows, hasJustPaid) {
  const { key } = account;
  const inAccount = Number(sum([account.balance_usd, account.credit_limit_usd]));
  const isBudgetLess = key.budget_usd !== null && Number(key.budget_left_usd) < inAccount;
  const left = isBudgetLess ? Number(key.budget_left_usd) : inAccount;
  const days = daysLeft(left, rows);
  const [subject, remedy] = isBudgetLess
    ? ["This key's budget", "Ask the account's holder for a new key."]
    : ["Your balance", link("#/credit", "Add credit")];
  const isLow = left < LOW_USD || (days !== null && days < LOW_DAYS);
  return [
    hasJustPaid && notice("good", "Your payment has arrived. Thank you. ", link("#/prices", "See how to make a call")),
    left <= 0
      ? notice("bad", `${subject} is used up, so calls are refused. `, remedy)
      : isLow && notice("warn", `${subject} is low. Calls are refused once it runs out. `, remedy),
    h(
      "div.figures",
      {},
      figure(Number(account.balance_usd) < 0 ? "Balance (you owe)" : "Balance", usd(account.balance_usd)),
      key.budget_usd !== null && figure("Left of this key's budget", usd(key.budget_left_usd)),
      figure("At this pace, it lasts", left > 0 ? inWords(days) : "–"),
      figure("Spent today", usd(rows.find((row) => row.day === day(0))?.usd ?? "0")),
      figure(`Spent in ${DAYS} days`, usd(sum(rows.map((row) => row.usd)))),
    ),
    h("div.aside", {}, card("Spending by day", spendingChart(rows, DAYS)), card("Your account", terms(account))),
  ];
}

function terms({ id, name, held_usd, discount_percent, credit_limit_usd, limits, key }) {
  const ifAny = (amount, text) => (Number(amount) ? text : null);
  return facts([
    ["Name", name ? h("bdi", {}, name) : null],
    ["Account", code(id)],
    ["This key", h("bdi", {}, key.name || (key.first ? "The first key" : key.id))],
    ["Expires", key.expires?.replace("T", " ").slice(0, 16)],
    ["Held for open calls", ifAny(held_usd, usd(held_usd))],
    ["Discount", ifAny(discount_percent, `${discount_percent}%`)],
    ["Credit limit", ifAny(credit_limit_usd, dollars(credit_limit_usd))],
    ["Requests a minute", ifAny(limits.requests_per_minute, count(limits.requests_per_minute))],
    ["Calls at once", ifAny(limits.calls_at_once, count(limits.calls_at_once))],
    ["Only the apps", limits.apps.join(", ") || null],
    ["Only the models", (key.models.length ? key.models : limits.models).join(", ") || null],
  ]);
}
