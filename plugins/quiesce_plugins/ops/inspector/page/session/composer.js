// Sending a message. It has an id, so that sending it again after an error cannot make two turns.
import { useContext, useRef, useState } from "preact/hooks";
import { parse, post } from "../client.js";
import { Pulse } from "../live.js";
import { Action, address, html, onEnter } from "../widgets.js";

const isAgent = (handler) => handler.startsWith("agent:");

// Whom a person last spoke to. Commands such as `sessions compact` send turns too, with no text.
function lastAddressed(turns) {
  const spokenTo =
    turns.findLast((turn) => isAgent(turn.handler)) ??
    turns.findLast(({ event }) => event.subject === "message" && event.data != null);
  return spokenTo?.handler;
}

function dataOf(typed, asJson) {
  try {
    return asJson ? parse(typed) : typed;
  } catch {
    throw new Error("The message is not JSON. Text needs quotes around it.");
  }
}

export function Composer({ session, turns, onSent }) {
  const { handlers = [] } = useContext(Pulse);
  const [picked, setPicked] = useState(null);
  const [scope, setScope] = useState("");
  const [asJson, setAsJson] = useState(false);
  const [input, sendButton, unsure, offered] = [useRef(), useRef(), useRef({}), useRef()];
  if (!input.current?.value)
    offered.current = lastAddressed(turns) ?? (handlers.includes("agent:default") ? null : handlers.find(isAgent));
  const handler = picked ?? offered.current ?? "agent:default";
  const { true: agents = [], false: others = [] } = Object.groupBy(
    [...new Set([...handlers, handler])].sort(),
    isAgent,
  );
  async function send() {
    const typed = input.current.value;
    if (!typed.trim()) return;
    const message = { handler, session, scope: scope || null, data: dataOf(typed, asJson) };
    if (unsure.current.message !== JSON.stringify(message))
      unsure.current = { message: JSON.stringify(message), id: crypto.randomUUID() };
    const sent = await post("/api/send", { ...message, id: unsure.current.id });
    unsure.current = {};
    if (input.current.value.startsWith(typed)) input.current.value = input.current.value.slice(typed.length);
    if (session) onSent();
    else location.hash = address({ session: sent.session });
  }
  const options = (label, names) =>
    names.length > 0 &&
    html`<optgroup label=${label}>
      ${names.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}</optgroup>`;
  return html`<div class="composer">
    <textarea ref=${input} rows="2" placeholder="Send a message" aria-label="Message" autofocus
      onKeyDown=${onEnter(() => sendButton.current.click())} />
    <div class="row">
      <select aria-label="Handler" value=${handler} onChange=${(event) => setPicked(event.target.value)}>
        ${options("Agents", agents)}${options("Other handlers", others)}</select>
      ${!session &&
        html`<input placeholder="Scope" aria-label="Scope" onInput=${(event) => setScope(event.target.value)} />`}
      <label><input type="checkbox" checked=${asJson}
        onChange=${(event) => setAsJson(event.target.checked)} /> JSON</label>
      <${Action} label="Send" run=${send} buttonRef=${sendButton} primary />
    </div>
  </div>`;
}
