// What is for sale, and how to call it.

import { get, session } from "./api.js";
import { notice, quoted, snippet } from "./parts.js";
import { waysInWords } from "./paying.js";
import { badge, card, choice, code, empty, field, filters, h, region, title } from "./widgets/dom.js";

const MOST_SHOWN = 100;
const json = JSON.stringify;
const identity = (item) => `${item.model ?? item.app} ${item.name} ${item.words} ${item.note}`;

export function prices(view) {
  const search = filters(view, field("Search", "q", view.query.q, { type: "search" }));
  search.hidden = true;
  const body = region((...data) => draw(view, ...data));
  async function load(account) {
    const listed = await get("prices", {}, { key: account && session.key });
    return () => {
      search.hidden = listed.prices.length <= 8;
      body.show(listed, Boolean(account), view.query);
    };
  }
  const head = title("Prices", h("p.dim", {}, "There is no subscription. You pay as you go."));
  return { nodes: [head, search, body], load, seconds: 15 };
}

function draw(view, listed, isSignedIn, { q = "", item, language }) {
  const found = listed.prices.filter((each) =>
    `${each.name} ${each.app}`.toLowerCase().includes(q.trim().toLowerCase()),
  );
  const shown = found.slice(0, MOST_SHOWN);
  const chosen = shown.find((each) => each.name === item) ?? shown[0];
  return [
    Number(listed.discount_percent) > 0 &&
      notice("good", `These prices include your discount of ${listed.discount_percent}%.`),
    card(
      null,
      shown.length ? h("ul.offers", {}, shown.map(offer)) : empty(q ? "Nothing matches." : "Nothing is for sale yet."),
      (found.length > shown.length || !listed.complete) && h("p.dim", {}, "There is more. Search to find it."),
    ),
    h(
      "div.aside",
      {},
      chosen && howToCall(view, shown, chosen, language),
      card(
        "How to pay",
        h(
          "ul.plain",
          {},
          waysInWords(listed.ways_to_pay, view.seller).map((way) => h("li", {}, way)),
        ),
        h("p.actions", {}, h("a.button.primary", { href: "#/credit" }, isSignedIn ? "Add credit" : "Get a key")),
      ),
    ),
  ];
}

function offer(item) {
  const rate = ({ usd, per }) => h("div", {}, h("b", {}, exactly(usd)), " ", h("span.dim", {}, `per ${per}`));
  const state = item.up ? badge("good", "Up") : badge("bad", "Down");
  return h(
    "li",
    { key: identity(item) },
    h(
      "div",
      {},
      h("h2", {}, h("bdi", {}, item.name), " ", state),
      h("span.dim", {}, item.note || code(new URL(item.url).pathname)),
    ),
    h("div.rates", {}, item.rates.length ? item.rates.map(rate) : h("b", {}, "Free")),
  );
}

// A price is never rounded.
const exactly = (usd) => `$${usd.replace(/\.\d$/, "$&0")}`;

function howToCall(view, items, item, language) {
  const examples = examplesFor(item);
  const chosen = Object.hasOwn(examples, language) ? language : "curl";
  const tab = (name) =>
    h(
      "button",
      {
        type: "button",
        key: name,
        "aria-pressed": `${name === chosen}`,
        onclick: () => view.filter({ language: name }),
      },
      name,
    );
  const names = Object.fromEntries(items.map(({ name }) => [name, name]));
  return card(
    "How to call it",
    h(
      "div.tools",
      {},
      h("div.tabs", { role: "group", "aria-label": "Language" }, Object.keys(examples).map(tab)),
      items.length > 1 && filters(view, choice("Example for", "item", item.name, names)),
    ),
    snippet(examples[chosen]),
    h(
      "p.dim",
      {},
      "Put your key in the environment variable ",
      code("API_KEY"),
      " first.",
      !item.model && " Add the body that the app expects.",
    ),
  );
}

function examplesFor({ url, model, method }) {
  const isChat = url.endsWith("/chat/completions");
  const [route, name, value] = isChat
    ? ["chat.completions", "messages", '[{"role": "user", "content": "Hello"}]']
    : ["embeddings", "input", '"Hello"'];
  const verb = method ?? "GET";
  const curl = `curl ${model || verb === "GET" ? "" : `-X ${verb} `}${quoted(url)} \\\n  -H "Authorization: Bearer $API_KEY"`;
  if (!model) {
    return {
      curl,
      Python: `import os\nimport requests\n\nanswer = requests.request(\n    ${json(verb)},\n    ${json(url)},\n    headers={"Authorization": f"Bearer {os.environ['API_KEY']}"},\n)\nprint(answer.text)`,
      JavaScript: `const answer = await fetch(${json(url)}, {\n  method: ${json(verb)},\n  headers: { Authorization: \`Bearer \${process.env.API_KEY}\` },\n});\nconsole.log(await answer.text());`,
    };
  }
  const base = json(url.replace(/\/v1\/(chat\/completions|embeddings)$/, "/v1"));
  const result = isChat ? "answer.choices[0].message.content" : "answer.data[0].embedding";
  return {
    curl: `${curl} \\\n  -H "Content-Type: application/json" \\\n  -d ${quoted(`{"model": ${json(model)}, "${name}": ${value}}`)}`,
    Python: `import os\nfrom openai import OpenAI\n\nclient = OpenAI(base_url=${base}, api_key=os.environ["API_KEY"])\nanswer = client.${route}.create(\n    model=${json(model)},\n    ${name}=${value},\n)\nprint(${result})`,
    JavaScript: `import OpenAI from "openai";\n\nconst client = new OpenAI({ baseURL: ${base}, apiKey: process.env.API_KEY });\nconst answer = await client.${route}.create({\n  model: ${json(model)},\n  ${name}: ${value},\n});\nconsole.log(${result});`,
  };
}
