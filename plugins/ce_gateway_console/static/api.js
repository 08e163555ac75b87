// The admin API. Paths are relative, so that the console works behind a proxy's prefix.

import { save, tell } from "./widgets/dialogs.js";
import { h, sentence } from "./widgets/dom.js";
import { query } from "./widgets/format.js";

const KEY = "ce-gateway pass";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const storedPass = () => localStorage.getItem(KEY);
export const signOut = () => localStorage.removeItem(KEY);

// A pass is tried first, so that a bad one does not replace the good one that other tabs use.
export async function signIn(pass) {
  await send("GET", "plugins", { pass: pass.trim() });
  localStorage.setItem(KEY, pass.trim());
}

async function send(method, path, { body, seconds = 30, pass = storedPass() }) {
  const response = await fetch(`../api/${path}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${encodeURI(pass ?? "")}` },
    signal: AbortSignal.timeout(seconds * 1000),
  });
  if (!response.ok) throw new Refused(response.status, (await response.json()).error);
  return response;
}

export const get = async (path, fields = {}) => (await send("GET", path + query(fields), {})).json();
export const change = async (method, path, body) => (await send(method, path, { body, seconds: 60 })).json();

// For routes that exist only with a role or a plugin.
export async function getIfPresent(path, fields) {
  try {
    return await get(path, fields);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

// Fills a list from the route of that name. A route that is absent has no rows.
export async function fill(list, name, fields = {}) {
  const page = await get(name, { ...list.asked(), ...fields }).catch((error) => {
    if (error.message !== "no such route") throw error;
  });
  list.show({ rows: page?.[name] ?? [], count: page?.count, next: page?.next });
  return page;
}

export async function download(path, fields, name) {
  try {
    save(await (await send("GET", path + query(fields), { seconds: 600 })).blob(), name);
  } catch (error) {
    tell("The download failed", h("p", {}, error.status ? sentence(error.message) : "The gateway did not answer."));
  }
}
