// Sending a message. It has an id, so that sending it again after an error cannot make two turns.
import { useContext, useRef, useState } from "preact/hooks";
import { get, parse, post } from "../client.js";
import { Member, Pulse, useRole } from "../live.js";
import { Action, address, html, onEnter } from "../widgets.js";

const isAgent = (handler) => handler.startsWith("agent:");

// Whom a person last spoke to. Commands such as `sessions compact` send turns too, with no text.
function lastAddressed(turns) {
  const spokenTo =
    turns.findLast((turn) => isAgent(turn.handler)) ??
    turns.findLast(({ event }) => event.subject === "message" && event.data != null);
  return spokenTo?.handler;
}

function usualHandler(turns, handlers) {
  const other = handlers.includes("agent:default") ? null : handlers.find(isAgent);
  return lastAddressed(turns) ?? other ?? "agent:default";
}

// For a message that is sent before the page knows whose session this is.
async function askForHandler(session) {
  const found = session && (await get("/page/session", { session }));
  const { handlers } = await get("/page/pulse", {});
  return usualHandler(found ? [...found.turns, ...found.unfinished] : [], handlers);
}

function dataOf(typed, asJson) {
  try {
    return asJson ? parse(typed) : typed;
  } catch {
    throw new Error("The message is not JSON. Text needs quotes around it.");
  }
}

export function Composer({ session, turns, isLoaded, onSent, onStarted }) {
  const { handlers } = useContext(Pulse);
  const { scopes } = useContext(Member);
  const maySend = useRole("operator");
  const [picked, setPicked] = useState(null);
  const [scope, setScope] = useState("");
  const [asJson, setAsJson] = useState(false);
  const [input, sendButton, unsure, offered] = [useRef(), useRef(), useRef({}), useRef()];
  // Once it is known, it does not change under a message that is being typed.
  const isKnown = isLoaded && handlers;
  if (isKnown && !(input.current?.value && offered.current)) offered.current = usualHandler(turns, handlers);
  const handler = picked ?? offered.current;
  const { true: agents = [], false: others = [] } = Object.groupBy(
    [...new Set([...(handlers ?? []), handler])].filter(Boolean).sort(),
    isAgent,
  );
  async function send() {
    const typed = input.current.value;
    if (!typed.trim()) return;
    const data = dataOf(typed, asJson);
    const message = { handler: handler ?? (await askForHandler(session)), session, scope: scope || null, data };
    if (unsure.current.message !== JSON.stringify(message))
      unsure.current = { message: JSON.stringify(message), id: crypto.randomUUID() };
    const sent = await post("/api/send", { ...message, id: unsure.current.id });
    unsure.current = {};
    if (input.current.value.startsWith(typed)) input.current.value = input.current.value.slice(typed.length);
    if (session) return onSent();
    onStarted(sent.session);
    location.hash = address({ session: sent.session });
  }
  const options = (label, names) =>
    names.length > 0 &&
    html`<optgroup label=${label}>
      ${names.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}</optgroup>`;
  if (!maySend) return null;
  return html`<div class="composer">
    <textarea ref=${input} rows="2" placeholder="Send a message" aria-label="Message" autofocus
      onKeyDown=${onEnter(() => sendButton.current.click())} />
    <div class="row">
      <select aria-label="Handler" value=${handler ?? ""} onChange=${(event) => setPicked(event.target.value)}>
        ${options("Agents", agents)}${!scopes && options("Other handlers", others)}</select>
      ${!session &&
        html`<input placeholder="Scope" aria-label="Scope" onInput=${(event) => setScope(event.target.value)} />`}
      <label><input type="checkbox" checked=${asJson}
        onChange=${(event) => setAsJson(event.target.checked)} /> JSON</label>
      <${Action} label="Send" run=${send} buttonRef=${sendButton} primary />
    </div>
  </div>`;
}
