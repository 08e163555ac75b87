// Shows the screen that the address names, and keeps it current.

import { Refused, signIn, signOut, storedPass } from "./api.js";
import { blocks } from "./blocks.js";
import { customer } from "./customer.js";
import { customers } from "./customers.js";
import { earnings } from "./earnings.js";
import { flow } from "./flow.js";
import { flows } from "./flows.js";
import { overview } from "./overview.js";
import { capital } from "./parts.js";
import { plugins } from "./plugins.js";
import { apps, runners } from "./runners.js";
import { sessions } from "./sessions.js";
import { report } from "./widgets/dialogs.js";
import { button, card, code, field, h, sentence, title } from "./widgets/dom.js";

// A screen takes a view, and returns its `nodes` and a `refresh`, which runs every so many `seconds`.
const SCREENS = { overview, apps, runners, flows, sessions, earnings, customers, blocks, plugins };
const OF_ONE = { flows: flow, customers: customer };
// A slow screen is asked so much less often, so that watching it takes at most a tenth of the gateway's time.
const REST = 10;
const [main, nav, connection] = ["main", "nav", "#connection"].map((name) => document.querySelector(name));
const refusal = h("p.card.bad", { role: "alert", hidden: true });
const leave = button("Sign out", () => {
  signOut();
  askToSignIn();
});
let screen;
let view;
let timer;
let isBusy = false;
let isStale = false;
let hasChanged = false;

async function route() {
  const [path, search] = location.hash.slice(2).split("?");
  const { pass, ...fields } = Object.fromEntries(new URLSearchParams(search));
  const [asked, id] = path.split("/");
  const name = Object.hasOwn(SCREENS, asked) ? asked : "overview";
  // An empty From is kept, since with none it would be thirty days ago.
  const keep = () => {
    const kept = Object.entries(fields).filter(([key, value]) => value || key === "since");
    history.replaceState(null, "", `#/${path}${kept.length ? `?${new URLSearchParams(kept)}` : ""}`);
  };
  if (pass) {
    keep();
    const fault = await signIn(pass).catch((error) => error);
    const text = "That link has expired, or is for another gateway.";
    if (fault && !storedPass()) return askToSignIn(text);
    if (fault) report(`${text} You are still signed in.`);
  }
  view = {
    id,
    query: fields,
    filter(changes) {
      Object.assign(fields, changes);
      keep();
      main.ariaBusy = "true";
      refresh();
    },
  };
  document.title = `${capital(name)} · ce-gateway`;
  for (const each of nav.querySelectorAll("a")) each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
  screen = ((id && OF_ONE[name]) || SCREENS[name])(view);
  main.replaceChildren(...screen.nodes, refusal);
  refuse(null);
  leave.hidden = false;
  refresh();
}

// One at a time, so that a slow answer cannot overwrite a newer one.
async function refresh() {
  clearTimeout(timer);
  isStale = isBusy;
  if (isBusy || !screen) return;
  isBusy = true;
  [view.hasChanged, hasChanged] = [hasChanged, false];
  const [pass, began] = [storedPass(), performance.now()];
  try {
    if (!document.hidden) await screen.refresh();
    connection.hidden = true;
    refuse(null);
  } catch (error) {
    if (!isStale) fail(error, pass);
  }
  isBusy = false;
  if (!isStale) main.ariaBusy = null;
  const wait = Math.max((connection.hidden ? screen?.seconds : 1) * 1000, (performance.now() - began) * REST);
  if (screen) timer = setTimeout(refresh, isStale ? 0 : Math.min(wait, 60_000));
}

function fail(error, pass) {
  const isAnswer = error instanceof Refused && error.status < 500;
  if (error.name === "TypeError" && !/fetch|network|load/i.test(error.message)) reportError(error);
  connection.hidden = isAnswer;
  connection.textContent =
    error instanceof Refused ? sentence(error.message) : "The connection to the gateway is lost. Trying again…";
  if (error.status === 401) {
    if (pass === storedPass()) askToSignIn(pass && "Your sign-in has expired.");
  } else if (isAnswer) refuse(sentence(error.message, main));
  // Figures that are only old may stay. Those for another filter than the one chosen may not.
  else if (main.ariaBusy) refuse("Nothing can be shown until the gateway answers.");
}

function refuse(text) {
  main.classList.toggle("refused", Boolean(text));
  refusal.hidden = !text;
  if (text && refusal.textContent !== text) refusal.textContent = text;
}

function askToSignIn(why) {
  screen = null;
  leave.hidden = true;
  const fault = h("p.bad", { role: "alert" }, why);
  async function onsubmit(event) {
    event.preventDefault();
    const error = await signIn(event.target.token.value).catch((error) => error);
    if (!error) return route();
    fault.textContent = error.status ? "That is not this gateway's token." : "The gateway did not answer.";
  }
  const token = field("Admin token", "token", "", { type: "password", required: true });
  const how = ["Run ", code("ce-gateway console"), " and open its link, or paste the token from "];
  main.replaceChildren(
    title("Sign in"),
    card(
      null,
      h("p", {}, how, code("admin.token"), " in the data folder."),
      h("form.filters", { onsubmit }, token, h("button.primary", { type: "submit" }, "Sign in")),
      fault,
    ),
  );
}

nav.append(...Object.keys(SCREENS).map((name) => h("a", { href: `#/${name}` }, capital(name))), leave);
addEventListener("hashchange", () => route().then(() => main.focus()));
addEventListener("changed", () => {
  hasChanged = true;
  refresh();
});
document.addEventListener("visibilitychange", refresh);
route();
