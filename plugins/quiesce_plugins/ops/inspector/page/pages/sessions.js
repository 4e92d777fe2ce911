// Every session, newest first.
import { useRef } from "preact/hooks";
import { count, plural } from "../format.js";
import { isInUse, useRoute, useSteady } from "../live.js";
import { Filter, For, Link, Problem, SessionLink, Table, Time, TurnState, Wait, html } from "../widgets.js";

const WAITS = [
  ["approval", "an answer"],
  ["limit", "a limit"],
  ["key", "a key"],
  ["time", "a time"],
  ["child", "a child"],
  ["retry", "a retry"],
  ["calm", "a calm"],
];
const STATES = [
  ["", "Any state"],
  ["busy"],
  ["waiting"],
  ["committed"],
  ["failed"],
  ["cancelled"],
  ...WAITS.map(([kind, words]) => [kind, `waits for ${words}`]),
];
const COLUMNS = [
  "Session",
  ["State", "roomy"],
  "Scope",
  ["Handler", "whole"],
  ["Turns", "right"],
  ["Last active", "right"],
];
const PAGING = ["time", "name"];

const cells = ({ name, state, waits, scope, handler, turns, time }) => [
  html`<${SessionLink} session=${name} />`,
  html`<${TurnState} is=${state} handler=${handler} />
    ${waits[0] && html` <small>for <${Wait} wait=${waits[0]} /></small>`}`,
  scope && html`<${Link} to=${{ page: "sessions", scope }}>${scope}<//>`,
  handler,
  count(turns),
  html`<${Time} at=${time} />`,
];

export function Sessions({ route }) {
  const { q, state, scope, time, name } = route;
  const { data, asked, error } = useRoute("/page/sessions", { q, state, scope, time, name });
  const list = useRef();
  const rows = useSteady(data?.sessions ?? [], (each) => each.name, isInUse(list.current), asked);
  const isHeld = rows.some((each, at) => each.name !== data.sessions[at]?.name);
  const from = ([time, name]) => ({ ...route, time, name });
  return html`<section class="page">
    <div class="row heading">
      <h1>Sessions ${data &&
        html`<small>${count(data.known)}${isHeld && " · the order is held while you point at the list"}</small>`}</h1>
      <${For} role="operator"><${Link} class="button primary" to=${{ page: "new" }}>New session<//><//>
    </div>
    <div class="row filters">
      <${Filter} route=${route} name="q" label="Any part of a name" paging=${PAGING} />
      <${Filter} route=${route} name="scope" label="Scope" paging=${PAGING} />
      <${Filter} route=${route} name="state" label="State" options=${STATES} paging=${PAGING} />
    </div>
    <${Problem} error=${error} />
    ${data && !data.whole &&
      html`<p class="notice">This list is not complete yet: ${plural(data.known, "session")} read so far.
        ${q && html` A whole name opens at once: <${SessionLink} session=${q} />`}</p>`}
    <div ref=${list}><${Table} columns=${COLUMNS} rows=${rows} keyOf=${(each) => each.name} cells=${cells}
      empty=${data && "No session fits."} /></div>
    <p class="row">${time && html`<${Link} to=${from([])}>Newest<//>`}
      ${data?.next && html`<${Link} to=${from(data.next)}>Older<//>`}</p>
  </section>`;
}
