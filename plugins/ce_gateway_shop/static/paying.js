// Buying credit, for a new key or for the one that is signed in.

import { change, get, newKey, session } from "./api.js";
import { contact, notice, quoted, snippet } from "./parts.js";
import { showKey, tell } from "./widgets/dialogs.js";
import { button, card, code, field, h, link, region, title } from "./widgets/dom.js";
import { dollars, sum } from "./widgets/format.js";

const AMOUNTS = [5, 10, 25, 100];
const PROXY = "http://127.0.0.1:8940";
const SAVE_IT =
  "This key is your sign-in, and it spends your credit. We keep no copy of it, and there is no password to reset.";
// What each rail is paid in, and the flags of `ce-gateway pay` for it.
const WALLETS = {
  x402: ["USDC", (way) => `--wallet wallet.json --network ${quoted(way.network_name)} --budget 10`],
  tickets: ["Livepeer tickets", () => "--signer http://127.0.0.1:8937 --budget 0.01"],
  credits: ["CE credits", () => "--node http://127.0.0.1:8844 --budget 1000"],
};

const wallets = (ways) => Object.keys(WALLETS).filter((rail) => ways[rail]);
const paidIn = (account) =>
  account ? sum([account.balance_usd, account.held_usd ?? "0", account.spent_usd ?? "0"]) : "0";
const fromTheSeller = (seller) => [
  "Ask the seller for a key and credit",
  seller.contact ? [": ", contact(seller)] : ".",
];

export function waysInWords(ways, seller) {
  const { stripe } = ways;
  const byCard = stripe && [
    h("b", {}, "By card"),
    `, from ${dollars(stripe.min_usd)}.`,
    stripe.play_money && " This shop takes play money.",
  ];
  const byWallet = wallets(ways).map((rail) => [h("b", {}, "By wallet"), `, in ${WALLETS[rail][0]}.`]);
  const found = [byCard, ...byWallet].filter(Boolean);
  return found.length ? [...found, "You need no account or email: your key is your sign-in."] : [fromTheSeller(seller)];
}

export function credit(view) {
  const body = region((ways, account, hasUnpaidKey) => {
    const isSelfServed = ways.stripe || (ways.top_up && wallets(ways).length);
    return [
      title(
        account ? "Add credit" : "Get a key",
        account && h("p.dim", {}, `Your balance is ${dollars(account.balance_usd)}.`),
      ),
      hasUnpaidKey &&
        notice(
          "warn",
          "Your new key has no credit yet, and works once it has. ",
          button("Show it again", () => keep(session.key)),
        ),
      h(
        "div.columns",
        {},
        ways.stripe && byCard(ways.stripe, account, view.seller),
        ways.top_up && wallets(ways).length > 0 && byWallet(ways, account, hasUnpaidKey),
      ),
      !isSelfServed && card(null, h("p", {}, "This shop takes no payments itself. ", fromTheSeller(view.seller))),
    ];
  });
  async function load(account) {
    const { ways_to_pay } = await get("prices", {}, { key: null });
    return () => body.show(ways_to_pay, account, !account && Boolean(session.key));
  }
  return { nodes: [body], load, seconds: 5 };
}

const keep = (key) => showKey("Your new key", key, SAVE_IT);

// `then` runs with a key that its holder has saved, which is a new one unless there is one already.
function withKey(verb, then) {
  const key = newKey();
  showKey("Save your new key", key, SAVE_IT, verb, () => {
    if (session.key !== key) session.signIn(key, false);
    session.payment = { isNew: true, before: "0" };
    return then();
  });
}

function byCard(way, account, seller) {
  const most = account ? way.max_usd : (way.max_first_usd ?? way.max_usd);
  const amounts = AMOUNTS.filter((usd) => usd >= way.min_usd && usd <= most);
  async function checkout(usd) {
    const { url } = await change("POST", account ? "checkout" : "checkout?new=true", { usd });
    session.payment = { isNew: !account, before: paidIn(account) };
    location.assign(url);
  }
  async function onsubmit(event) {
    event.preventDefault();
    const form = event.currentTarget;
    const usd = form.usd.value;
    if (!session.key) return withKey("Continue to payment", () => checkout(usd));
    if (form.isBusy) return;
    form.isBusy = true;
    await checkout(usd).catch((error) =>
      tell(
        "The payment could not begin",
        h("p", {}, error.status ? error.message : "The shop cannot be reached.", " You have not been charged."),
      ),
    );
    form.isBusy = false;
  }
  const preset = (usd) => button(`$${usd}`, ({ target }) => Object.assign(target.form.usd, { value: usd }));
  const limits = { type: "number", min: way.min_usd, max: most, step: "0.01", required: true };
  return card(
    "By card",
    way.play_money && notice("accent", "This shop takes play money. No real card is charged."),
    h(
      "form.stack",
      { onsubmit },
      field(`Amount in USD, from ${way.min_usd} to ${most}`, "usd", amounts[1] ?? way.min_usd, limits),
      h("div.actions", {}, amounts.map(preset)),
      h("button.primary", { type: "submit" }, "Pay by card"),
    ),
    h(
      "p.dim",
      {},
      !session.key && "You get your key first. ",
      "You give your card on the next page, and the seller never sees it.",
      seller.terms_url && [" By paying you accept ", link(seller.terms_url, "the terms"), "."],
    ),
  );
}

function byWallet(ways, account, hasUnpaidKey) {
  const { url, min_usd, max_usd } = ways.top_up;
  const usd = Math.min(Math.max(5, min_usd), max_usd);
  const seller = quoted(url.replace(/(\/_ce)?\/top-up$/, ""));
  const proxies = wallets(ways).map((rail) => [
    h("p", {}, `To pay in ${WALLETS[rail][0]}, start the paying proxy:`),
    snippet(`ce-gateway pay --url ${seller} \\\n  ${WALLETS[rail][1](ways[rail])}`),
  ]);
  const target = `?usd=${usd}${account ? "" : "&new=true"}`;
  if (!account && !hasUnpaidKey) {
    const text = `Pay in ${wallets(ways)
      .map((rail) => WALLETS[rail][0])
      .join(" or ")}, from ${dollars(min_usd)}. You get your key first.`;
    return card(
      "By wallet",
      h("p", {}, text),
      h(
        "p.actions",
        {},
        button("Pay by wallet", () => withKey("Continue", () => {})),
      ),
    );
  }
  return card(
    "By wallet",
    proxies,
    h("p", {}, "Then, with your key in ", code("API_KEY"), ":"),
    snippet(`curl -X POST '${PROXY}/_ce/top-up${target}' \\\n  -H "Authorization: Bearer $API_KEY"`),
    h(
      "p.dim",
      {},
      ways.x402 && ["Any x402 client can post to ", code(url + target), " instead. "],
      "This page shows the credit when it arrives.",
    ),
  );
}

// Where the card page sends the buyer back to.
export function paid(view) {
  const began = Date.now();
  const body = region((isLate) =>
    card(
      null,
      h("p.empty", { role: "status" }, "Waiting for your payment to arrive…"),
      isLate &&
        h(
          "p",
          {},
          "Some payments take a while. It is credited to your key even if you close this page. If it was declined, ",
          link("#/credit", "try again"),
          ".",
        ),
    ),
  );
  async function load(account) {
    return () => {
      const { payment, key } = session;
      const hasArrived = account && (!payment || Number(paidIn(account)) > Number(payment.before));
      if (key && !hasArrived) return body.show(Date.now() - began > 10_000);
      session.payment = null;
      view.go(key ? `balance${payment ? "?paid=1" : ""}` : "sign-in");
    };
  }
  return { nodes: [title("Your payment"), body], load, seconds: 2 };
}
