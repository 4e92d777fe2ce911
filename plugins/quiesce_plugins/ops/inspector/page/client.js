// The server's routes, and JSON that keeps every digit.

// A number that JavaScript would write otherwise, such as 1234567890123456789 or 1.0.
class Exact {
  constructor(source) {
    this.source = source;
  }
  valueOf = () => Number(this.source);
  toString = () => this.source;
  toJSON = () => JSON.rawJSON(this.source);
}

export const keepsDigits = "rawJSON" in JSON;
export const isNumber = (value) => typeof value === "number" || value instanceof Exact;
export const parse = (text) =>
  JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? new Exact(source) : value,
  );

// `outage` says which link of the chain has failed. Without one, the request itself was refused.
function failure(message, outage) {
  return Object.assign(new Error(message), { outage });
}

// That of `quiesce ui`'s link. Behind a sign-in there is none, and the host's own storage is left alone.
const TOKEN = `quiesce token ${location.pathname}`;
export const token = () => localStorage.getItem(TOKEN);
export const keepToken = (value) => localStorage.setItem(TOKEN, value);

async function request(path, options) {
  const headers = { "content-type": "application/json" };
  if (token()) headers.authorization = `Bearer ${token()}`;
  const response = await fetch(`.${path}`, { ...options, headers, redirect: "manual" }).catch(() => {
    throw failure("quiesce ui does not answer", "console");
  });
  if (response.ok) return response;
  if (response.type === "opaqueredirect") throw failure("you are not signed in", "token");
  const { error } = await response
    .json()
    .catch(() => ({ error: `quiesce ui failed with ${response.status}: see its log` }));
  throw failure(error, { 401: "token", 503: "ledger" }[response.status]);
}

export const withoutBlanks = (query) =>
  new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));
export const get = async (route, query, signal) =>
  parse(await (await request(`${route}?${withoutBlanks(query)}`, { signal })).text());
export const post = async (route, body) =>
  parse(await (await request(route, { method: "POST", body: JSON.stringify(body) })).text());

// Server-sent events. EventSource cannot send a header, so they are read through fetch.
export async function listen(route, query, signal, receive) {
  const response = await request(`${route}?${withoutBlanks(query)}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) receive(parse(event.slice("data: ".length)));
  }
}
