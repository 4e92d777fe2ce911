// What stands in for the app's own sign-in, and what this tab remembers.

import { useState } from "react";

export const API = "/chat";
export const CUSTOMERS = { ann: "Ann, of Acme", bob: "Bob, of Globex" };

export function signedIn(user: string): Record<string, string> {
  return { authorization: `Bearer ${user}` };
}

export async function request(user: string, method: string, path: string, body?: object): Promise<any> {
  const headers = { ...signedIn(user), "content-type": "application/json" };
  const response = await fetch(API + path, { method, headers, body: JSON.stringify(body) });
  const said = await response.json().catch(() => null);
  if (!response.ok) throw new Error(said?.error ?? `The server answered ${response.status}.`);
  return said;
}

export function newChatId(): string {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** State that outlasts a reload. The key must not change while the component is mounted. */
export function useKept(key: string, initial = ""): [string, (value: string) => void] {
  const [value, setValue] = useState(() => sessionStorage.getItem(key) ?? initial);
  const keep = (next: string) => {
    setValue(next);
    if (next) sessionStorage.setItem(key, next);
    else sessionStorage.removeItem(key);
  };
  return [value, keep];
}
