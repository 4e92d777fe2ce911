// What the pages are made of. Preact makes a text node of every string, so nothing is ever parsed as markup.
import htm from "htm";
import { h } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { withoutBlanks } from "./client.js";
import { brief, date, relative, text } from "./format.js";
import { Pulse, refresh, useRole } from "./live.js";

export const html = htm.bind(h);

export const address = (route) => `#${withoutBlanks(route)}`;

// For a filter, which is no step of the history.
export function replaceRoute(route) {
  location.replace(address(route));
}

export const Link = ({ to, children, ...rest }) => html`<a href=${address(to)} ...${rest}>${children}</a>`;
export const SessionLink = ({ session, turn }) => html`<${Link} class="name" to=${{ session, turn }}>${session}<//>`;
export const Code = ({ value }) => html`<pre tabindex="0">${text(value)}</pre>`;
export const Field = ({ label, value }) => html`<h4>${label}</h4><${Code} value=${value} />`;
export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;
export const Time = ({ at }) => at != null && html`<time title=${date(at)}>${relative(at)}</time>`;

const TONES = {
  good: ["committed", "active", "approved", "answered", "retried"],
  warn: ["busy", "running", "waiting", "loading", "draining", "cut off"],
  bad: ["failed", "degraded", "dead letter", "no worker", "refused", "failed again"],
};

export function State({ is }) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(is)) ?? "";
  return html`<span class="state ${tone}">${is}</span>`;
}

// The ledger calls a turn busy even if nobody can run it.
export function TurnState({ is, handler }) {
  const { handlers, outage } = useContext(Pulse);
  if (!["busy", "running"].includes(is)) return html`<${State} is=${is} />`;
  return html`<${State} is=${outage ? "unknown" : handlers && !handlers.includes(handler) ? "no worker" : is} />`;
}

export function Wait({ wait: { kind, about, key } }) {
  const session = html`<${SessionLink} session=${about} />`;
  const words = {
    key: html`the key <code>${key}</code>`,
    time: about || "a time",
    limit: `the limit “${about}”`,
    approval: html`<${Link}
      to=${{ page: "approvals", q: about?.split(",")[0] }}>an answer${about?.replace(/^[^,]*, of/, " about")}<//>`,
    child: html`the child ${session}`,
    children: `its children (${about})`,
    calm: `a calm, as ${about}`,
    retry: html`a retry, after <span class="error">${about}</span>`,
    undo: html`its undo calls, in ${session}`,
    handler: html`a worker with the handler <code>${about}</code>`,
    slow: "its worker: it is running, or queued for a slot",
    unknown: "something",
  };
  return Object.hasOwn(words, kind) ? words[kind] : `${kind} ${about}`;
}

// Its content is built when it is first opened, since it can be large. The browser keeps whether it is open.
export function Fold({ summary, class: kind = "step", children }) {
  const [opened, setOpened] = useState(false);
  return html`<details class=${kind} onToggle=${() => setOpened(true)}>
    <summary>${summary}</summary>
    ${opened && html`<div class="inside">${children}</div>`}
  </details>`;
}

export const Value = ({ label, value, whole = value }) =>
  html`<${Fold} summary=${html`<b>${label}</b> ${brief(value)}`}><${Code} value=${whole} /><//>`;

// A column is its title, or [title, class]. The table scrolls sideways before it splits a word.
export function Table({ columns, rows, keyOf, cells, empty }) {
  if (!rows.length) return empty && html`<${Empty}>${empty}<//>`;
  const kinds = columns.map((column) => [column].flat());
  return html`<div class="table" tabindex="0"><table>
    <thead><tr>${kinds.map(([title, kind]) => html`<th class=${kind}>${title}</th>`)}</tr></thead>
    <tbody>
      ${rows.map(
        (row) => html`<tr key=${keyOf(row)} class=${row.gone && "gone"}>
        ${cells(row).map((cell, at) => html`<td class=${kinds[at][1]}>${cell}</td>`)}
      </tr>`,
      )}
    </tbody>
  </table></div>`;
}

// An outage is the status bar's to report.
export const Problem = ({ error }) =>
  error && !error.outage && html`<p class="error" role="alert">${error.message}</p>`;

const DOUBLE_CLICK = 700;
let lastPress = { time: -Infinity };

// The second half of a double click must not land on another button that has come under the pointer.
function isStray(event) {
  const [before, { timeStamp: time, clientX: x, clientY: y, currentTarget: button }] = [lastPress, event];
  const byPointer = event.detail > 0;
  if (byPointer && time - before.time < DOUBLE_CLICK && Math.hypot(x - before.x, y - before.y) < 8)
    return button !== before.button;
  lastPress = { time, x, y, button };
  return false;
}

export const For = ({ role, children }) => useRole(role) && children;

// A button that changes something, shown to the role that it `needs`.
// `target` completes its name, and `warning` is a question to confirm first.
export function Action({ label, target, run, warning, disabled, primary, buttonRef, needs = "operator" }) {
  const isAllowed = useRole(needs);
  const [{ busy, error }, setState] = useState({});
  const isRunning = useRef(false);
  const { outage } = useContext(Pulse);
  useEffect(() => void (outage || setState((state) => (state.error?.outage ? {} : state))), [outage]);
  async function press(event) {
    if (isRunning.current || isStray(event) || (warning && !confirm(warning))) return;
    isRunning.current = true;
    setState({ busy: true });
    setState(
      await run().then(
        () => ({}),
        (error) => ({ error }),
      ),
    );
    isRunning.current = false;
    refresh();
  }
  if (!isAllowed) return null;
  const name = target && `${label}: ${target}`;
  return html`
    <button type="button" ref=${buttonRef} class=${primary && "primary"} aria-label=${name} title=${name}
      disabled=${disabled || busy} onClick=${press}>${label}</button>
    ${error && html`<span class="error refusal" role="alert">${error.message}
      ${error.outage && ". It is safe to press again."}</span>`}
  `;
}

export function onEnter(action) {
  return (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  };
}

// An input that is a parameter of the address. A change goes back to the first page, by dropping the `paging` ones.
export function Filter({ route, name, label, options, paging = [] }) {
  const input = useRef();
  const change = ({ target }) =>
    replaceRoute({ ...route, ...Object.fromEntries(paging.map((key) => [key, ""])), [name]: target.value });
  useEffect(() => {
    if (options || document.activeElement !== input.current) input.current.value = route[name] ?? options?.[0][0] ?? "";
  }, [route[name]]);
  if (!options)
    return html`<input ref=${input} type="search" placeholder=${label} aria-label=${label} onInput=${change} />`;
  return html`<select ref=${input} aria-label=${label} onChange=${change}>
    ${options.map(([value, words]) => html`<option value=${value}>${words ?? value}</option>`)}
  </select>`;
}
