// The admin API. Paths are relative, so that the console works behind a proxy's prefix.

import { save } from "./widgets/dialogs.js";

const KEY = "ce-gateway pass";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const signIn = (pass) => localStorage.setItem(KEY, pass.trim());
export const signOut = () => localStorage.removeItem(KEY);

export function query(fields) {
  const text = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

async function send(method, path, body, seconds) {
  const response = await fetch(`../api/${path}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${encodeURI(localStorage.getItem(KEY) ?? "")}` },
    signal: AbortSignal.timeout(seconds * 1000),
  });
  if (!response.ok) throw new Refused(response.status, (await response.json()).error);
  return response;
}

export const get = async (path, fields = {}) => (await send("GET", path + query(fields), undefined, 10)).json();
export const change = async (method, path, body) => (await send(method, path, body, 60)).json();

// For routes that exist only with a role or a plugin.
export async function getIfPresent(path, fields) {
  try {
    return await get(path, fields);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export async function download(path, fields, name) {
  const response = await send("GET", path + query(fields), undefined, 600);
  save(await response.blob(), name);
}
