// Shows the screen that the address names, and keeps it current.

import { charges, statement, usage } from "./activity.js";
import { get, Refused, session } from "./api.js";
import { balance } from "./balance.js";
import { keys, signIn } from "./keys.js";
import { contact } from "./parts.js";
import { credit, paid } from "./paying.js";
import { prices } from "./prices.js";
import { button, card, empty, h, link } from "./widgets/dom.js";
import { update } from "./widgets/elements.js";
import { query } from "./widgets/format.js";

// A screen takes a view, and returns its `nodes` and a `load(account)`, which runs every so many `seconds`.
// That fetches what it needs, and returns the function that draws it.
const SCREENS = {
  balance: { title: "Balance", open: balance, needs: "key" },
  prices: { title: "Prices", open: prices },
  usage: { title: "Usage", open: usage, needs: "key" },
  charges: { title: "Charges", open: charges, needs: "key" },
  statement: { title: "Statement", open: statement, needs: "first key" },
  keys: { title: "Keys", open: keys, needs: "first key" },
  credit: { title: "Add credit", open: credit, isUnlisted: true },
  paid: { title: "Your payment", open: paid, isUnlisted: true },
  "sign-in": { title: "Sign in", open: signIn, isUnlisted: true },
};
const SLOW_SECONDS = 4;
const RETRY_SECONDS = 3;
const REST = 30;
const [header, main, footer, banner] = ["header", "main", "footer", "#connection"].map((name) =>
  document.querySelector(name),
);
let seller;
let account = null;
let current;
let timer;
let round = 0;

function route(notice) {
  const [asked, search] = location.hash.slice(2).split("?");
  const isSignedIn = Boolean(session.key) && !session.payment?.isNew;
  let name = Object.hasOwn(SCREENS, asked) ? asked : isSignedIn ? "balance" : "prices";
  if (SCREENS[name].needs && !isSignedIn) name = session.key ? "credit" : "sign-in";
  if (!isSignedIn) account = null;
  const fields = Object.fromEntries(new URLSearchParams(search));
  const view = {
    query: fields,
    notice,
    get seller() {
      return seller;
    },
    filter(changes) {
      history.replaceState(null, "", `#/${asked}${query(Object.assign(fields, changes))}`);
      main.ariaBusy = "true";
      refresh();
    },
    // With no screen, the one that the address names.
    go(screen) {
      if (screen) history.replaceState(null, "", `#/${screen}`);
      route();
      main.focus();
    },
  };
  current = { name, isDrawn: false, ...SCREENS[name].open(view) };
  main.replaceChildren(...current.nodes);
  drawFrame();
  refresh();
}

// Only the newest round may draw, so that a slow answer cannot overwrite a later one.
async function refresh() {
  clearTimeout(timer);
  const [mine, screen, key] = [++round, current, session.key];
  const slow = setTimeout(() => mine === round && announce("This is taking longer than usual…"), SLOW_SECONDS * 1000);
  const began = performance.now();
  let seconds = screen.seconds;
  try {
    seller ??= await get("shop/seller.json", {}, { key: null });
    const found = await readAccount();
    const draw = await screen.load(found);
    if (mine !== round) return;
    account = found;
    main.ariaBusy = null;
    if (screen.isFailed) main.replaceChildren(...screen.nodes);
    Object.assign(screen, { isDrawn: true, isFailed: false });
    drawFrame();
    announce(null);
    draw();
    // A report that is slow to make is asked for less often.
    seconds &&= Math.min(Math.max(seconds, ((performance.now() - began) / 1000) * REST), 60);
  } catch (error) {
    if (mine !== round) return;
    // The key may be one that this page has just rotated, or is rotating.
    const isKeyInFlux = key !== session.key || document.querySelector("dialog[aria-busy]");
    if (error.status !== 401 || !key) fail(screen, error);
    else if (!isKeyInFlux) return leave(`You have been signed out. ${error.message}`);
    seconds = RETRY_SECONDS;
  } finally {
    clearTimeout(slow);
  }
  if (mine === round && seconds) timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
}

async function readAccount() {
  if (!session.key) return null;
  try {
    const found = await get("account");
    if (session.payment?.isNew) session.payment = { ...session.payment, isNew: false };
    return found;
  } catch (error) {
    // A new key is unknown until its payment arrives.
    if (error.status === 401 && session.payment?.isNew) return null;
    throw error;
  }
}

function fail(screen, error) {
  if (!(error instanceof Refused)) console.error(error);
  const text = error instanceof Refused ? error.message : "The shop cannot be reached.";
  // Figures that are only old may stay. Those for another filter than the one chosen may not.
  if (screen.isDrawn && !main.ariaBusy && !screen.isFailed) return announce(`${text} Trying again…`, "failed");
  announce(null);
  main.ariaBusy = null;
  const retry = h("p.actions.centred", {}, button("Try again", refresh));
  const page = h(
    "div",
    {},
    h("h1", {}, SCREENS[screen.name].title),
    card(null, h("div", { role: "alert" }, empty(text)), retry),
  );
  if (screen.isFailed) update(main, page);
  else main.replaceChildren(...page.children);
  screen.isFailed = true;
}

function announce(text, tone = "slow") {
  banner.hidden = !text;
  banner.className = tone;
  if (text && banner.textContent !== text) banner.textContent = text;
}

function leave(notice) {
  session.signOut();
  history.replaceState(null, "", notice ? "#/sign-in" : "#/prices");
  route(notice);
}

function drawFrame() {
  const name = seller?.name ?? location.host;
  const isSignedIn = Boolean(session.key) && !session.payment?.isNew;
  const may = { key: isSignedIn, "first key": isSignedIn && account?.key.first !== false };
  const tabs = Object.entries(SCREENS)
    .filter(([, each]) => !each.isUnlisted && (!each.needs || may[each.needs]))
    .map(([key, each]) =>
      h("a", { key, href: `#/${key}`, "aria-current": key === current.name && "page" }, each.title),
    );
  const actions = isSignedIn
    ? [button("Sign out", () => leave()), h("a.button.primary", { href: "#/credit" }, "Add credit")]
    : [h("a.button", { href: "#/sign-in" }, "Sign in"), h("a.button.primary", { href: "#/credit" }, "Get a key")];
  const brand = h("a.brand", { href: "#/" }, h("bdi", {}, name));
  const nav = isSignedIn && h("nav", { "aria-label": "Screens" }, tabs);
  update(header, h("div", {}, brand, nav, h("div.actions", {}, actions)));
  document.title = `${SCREENS[current.name].title} · ${name}`;
  const terms = seller?.terms_url && link(seller.terms_url, "Terms");
  update(footer, h("div", {}, h("span", {}, "Prices are in US dollars, and days in UTC."), terms, contact(seller)));
}

addEventListener("hashchange", () => {
  route();
  main.focus();
});
addEventListener("changed", refresh);
// The card page's Back button may show this page again without loading it.
addEventListener("pageshow", (event) => event.persisted && route());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
route();
