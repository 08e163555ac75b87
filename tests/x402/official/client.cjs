// Usage: client.cjs PACKAGE KEY URL... Posts to each with that client, and prints the answers.
const { privateKeyToAccount } = require("viem/accounts");

const [name, key, ...urls] = process.argv.slice(2);
const { wrapFetchWithPayment, x402Client } = require(name);
let payer = privateKeyToAccount(key);
if (name === "@x402/fetch") {
  const { ExactEvmScheme } = require("@x402/evm/exact/client");
  payer = new x402Client().register("eip155:*", new ExactEvmScheme(payer));
}

async function main() {
  for (const url of urls) {
    const answer = await wrapFetchWithPayment(fetch, payer)(url, { method: "POST", body: "hello" });
    const header = name === "x402-fetch" ? "X-PAYMENT-RESPONSE" : "PAYMENT-RESPONSE";
    console.log(JSON.stringify([answer.status, answer.headers.get(header), await answer.text()]));
  }
}

main();
