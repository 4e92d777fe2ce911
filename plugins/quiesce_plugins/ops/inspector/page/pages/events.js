// Triggers, and what became of each event.
import { useRef, useState } from "preact/hooks";
import { count, json, plural } from "../format.js";
import { isInUse, useRoute } from "../live.js";
import { Filter, Link, Problem, SessionLink, State, Table, Time, TurnState, Value, html } from "../widgets.js";

const WHY_NOT = "The trigger may be newer, the turn far back in a queue, or the session removed.";

function Route({
  route: {
    trigger,
    handler,
    outcome: { state, session, turn, note, batch },
  },
}) {
  const where = session && html`<${SessionLink} session=${session} turn=${turn} />`;
  const words = {
    dead: html`<${State} is="dead letter" /> <${Link} to=${{ page: "dead", q: handler }}>${note}<//>`,
    filtered: html`<${State} is="filtered" /> ${note}`,
    held: html`<${State} is="not delivered" /> No turn for it was found. Its filters said: ${note}`,
    unknown: html`<${State} is="not found" /> ${note ?? html`No turn for it was found in ${where}. ${WHY_NOT}`}`,
  };
  const turned = html`<${TurnState} is=${state} handler=${handler} /> in ${where}
    ${batch && `, in a batch of ${count(batch)}`}
    ${state === "failed" && html`<div class="error">${note}</div>`}`;
  return html`<div class="route"><small>${trigger}</small><div>${words[state] ?? turned}</div></div>`;
}

function fate({ routed, routes, hint }) {
  if (!routed) return html`<${State} is="waiting" /> No worker has routed it yet.`;
  return routes.length
    ? routes.map((each) => html`<${Route} route=${each} />`)
    : html`<${State} is="not found" /> No turn for it was found. No trigger matches this subject.${hint}`;
}

function queueOf(queued, isWhole) {
  if (queued > 0) return `${isWhole ? "" : "at least "}${count(queued)} queued`;
  return isWhole ? "" : "not known";
}

// The rows stay as they are while the user points at them, or has one open.
function useHeld(events, asked, list) {
  const held = useRef({});
  const [, redraw] = useState();
  const holds = held.current.asked === asked && (isInUse(list.current) || list.current?.querySelector("details[open]"));
  const newer = new Map(events.map((each) => [each.position, each]));
  const rows =
    holds && held.current.rows.length ? held.current.rows.map((each) => newer.get(each.position) ?? each) : events;
  held.current = { asked, rows };
  const unshown = events.filter((each) => each.position > rows[0].position).length;
  return [rows, unshown, () => redraw((held.current = {}))];
}

export function Events({ route }) {
  const { data, asked, error } = useRoute("/page/events", { q: route.q, before: route.before });
  const list = useRef();
  const [events, unshown, release] = useHeld(data?.events ?? [], asked, list);
  const eventCells = (each) => [
    html`<${Time} at=${each.event.time} />`,
    html`<${Value} label=${each.event.subject} value=${each.event.data} whole=${each.event} />`,
    fate(each),
  ];
  const triggerCells = ({ name, subject, handler, session, filters, last, queued }) => [
    name,
    html`<code>${subject}</code>
      ${Object.entries(filters).map(([filter, value]) => html`<div class="quiet">${filter} ${json(value)}</div>`)}`,
    html`${handler}<div class="quiet">in ${session ?? name}</div>`,
    last
      ? html`<${Link} to=${{ session: last.session, turn: last.turn }}><${Time} at=${last.time} /><//>`
      : data.whole
        ? "none found"
        : "…",
    queueOf(queued, data.has_all_queues),
  ];
  return html`<section class="page">
    <h1>Events</h1>
    <${Problem} error=${error} />
    ${
      data &&
      html`<section class="triggers">
      <h2>Triggers</h2>
      <${Table} columns=${["Name", "Subject", "Goes to", ["Last fired", "right"], ["Queue", "right"]]}
        rows=${data.triggers} keyOf=${(each) => each.name} cells=${triggerCells} empty="There are no triggers." />
    </section>`
    }
    <h2>What arrived <small>newest first</small></h2>
    <div class="row filters">
      <${Filter} route=${route} name="q" label="Part of a subject, or an id" paging=${["before"]} />
      ${unshown > 0 && html`<button onClick=${release}>Show ${plural(unshown, "newer event")}</button>`}
    </div>
    <div ref=${list} class="events">
      <${Table} columns=${[["When", "whole"], ["Event", "half"], "Where it went"]} rows=${events}
        keyOf=${(each) => each.position} cells=${eventCells}
        empty=${data && (data.next ? "None of these 1,000 events fits." : "No event is kept that fits.")} />
    </div>
    <p class="row">
      ${route.before && html`<${Link} to=${{ ...route, before: "" }}>Newest<//>`}
      ${data?.next && html`<${Link} to=${{ ...route, before: unshown ? events.at(-1).position : data.next }}>Older<//>`}
    </p>
  </section>`;
}
