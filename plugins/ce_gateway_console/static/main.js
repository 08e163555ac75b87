// Shows the screen that the address names, and keeps it current.

import { query, Refused, signIn, signOut } from "./api.js";
import { customers } from "./customers.js";
import { earnings } from "./earnings.js";
import { flows } from "./flows.js";
import { overview } from "./overview.js";
import { plugins } from "./plugins.js";
import { runners } from "./runners.js";
import { card, code, field, h, title } from "./widgets/dom.js";

// A screen takes a view, and returns its `nodes` and a `refresh`, which runs every so many `seconds`.
const SCREENS = { overview, flows, earnings, customers, runners, plugins };
const [main, nav, connection] = ["main", "nav", "#connection"].map((name) => document.querySelector(name));
const capital = (name) => name[0].toUpperCase() + name.slice(1);
let screen;
let timer;
let isBusy = false;
let isStale = false;

function route() {
  const [path, search] = location.hash.slice(2).split("?");
  const { pass, ...fields } = Object.fromEntries(new URLSearchParams(search));
  const [asked, id] = path.split("/");
  const name = Object.hasOwn(SCREENS, asked) ? asked : "overview";
  const view = {
    id,
    query: fields,
    filter(changes) {
      history.replaceState(null, "", `#/${path}${query(Object.assign(fields, changes))}`);
      refresh();
    },
  };
  if (pass) {
    signIn(pass);
    history.replaceState(null, "", `#/${path}${query(fields)}`);
  }
  document.title = `${capital(name)} · ce-gateway`;
  for (const each of nav.children) each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
  screen = SCREENS[name](view);
  main.replaceChildren(...screen.nodes);
  refresh();
}

// One at a time, so that a slow answer cannot overwrite a newer one.
async function refresh() {
  clearTimeout(timer);
  isStale = isBusy;
  if (isBusy || !screen) return;
  isBusy = true;
  try {
    if (!document.hidden) await screen.refresh();
    connection.hidden = true;
  } catch (error) {
    connection.hidden = error.status === 401;
    connection.textContent =
      error instanceof Refused ? error.message : "The connection to the gateway is lost. Trying again…";
    if (error.status === 401 && !isStale) askToSignIn();
  }
  isBusy = false;
  if (screen) timer = setTimeout(refresh, isStale ? 0 : (connection.hidden ? screen.seconds : 1) * 1000);
}

function askToSignIn() {
  screen = null;
  signOut();
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.token.value);
    route();
  };
  const token = field("Admin token", "token", "", { type: "password", required: true });
  main.replaceChildren(
    title("Sign in"),
    card(
      null,
      h(
        "p",
        {},
        "Run ",
        code("ce-gateway console"),
        " and open its link, or paste the token from ",
        code("admin.token"),
        " in the data folder.",
      ),
      h("form.filters", { onsubmit }, token, h("button.primary", { type: "submit" }, "Sign in")),
    ),
  );
}

nav.append(...Object.keys(SCREENS).map((name) => h("a", { href: `#/${name}` }, capital(name))));
addEventListener("hashchange", () => {
  route();
  main.focus();
});
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", refresh);
route();
