// The buyer's routes, and the key that signs in to them. Paths are relative, so that any base path works.
import { query } from "./widgets/format.js";

const KEY = "ce-gateway key";
const PAYMENT = "ce-gateway payment";

export class Refused extends Error {
  constructor(status, reason, message) {
    super(message.replace(/^(?!\w*_)./, (letter) => letter.toUpperCase()).replace(/[^.?]$/, "$&."));
    Object.assign(this, { status, reason });
  }
}

// The key stays in this tab, unless its holder asks for it to be remembered.
export const session = {
  get key() {
    return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
  },
  get isRemembered() {
    return localStorage.getItem(KEY) !== null && sessionStorage.getItem(KEY) === null;
  },
  // A payment that has begun: {isNew, before}, where `before` is what had been paid in until then.
  get payment() {
    return JSON.parse(sessionStorage.getItem(PAYMENT));
  },
  set payment(value) {
    sessionStorage.setItem(PAYMENT, JSON.stringify(value));
  },
  signIn(key, remember) {
    this.signOut();
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  },
  signOut() {
    if (this.isRemembered) localStorage.removeItem(KEY);
    sessionStorage.removeItem(KEY);
    sessionStorage.removeItem(PAYMENT);
  },
};

export function newKey() {
  const bytes = crypto.getRandomValues(new Uint8Array(24));
  return `sk-ce-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

export async function send(method, path, { body, key = session.key, seconds = 20 } = {}) {
  const response = await fetch(`../${path}`, {
    method,
    body: body && JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(seconds * 1000),
  });
  if (response.ok) return response;
  // An answer with no reason is that of some proxy in between, and says nothing about the key.
  const reason = response.headers.get("Gateway-Refusal");
  if (!reason) throw new Error(`status ${response.status}`);
  throw new Refused(response.status, reason, (await response.json()).error);
}

export const get = async (path, fields = {}, options = {}) => (await send("GET", path + query(fields), options)).json();
export const change = async (method, path, body) => (await send(method, path, { body, seconds: 60 })).json();
