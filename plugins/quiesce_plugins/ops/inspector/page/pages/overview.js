// What the deployment is doing.
import { useContext, useRef } from "preact/hooks";
import { count, dollars, duration, plural, price, sum } from "../format.js";
import { Member, isInUse, useRoute, useSteady } from "../live.js";
import { Empty, Filter, Link, Problem, SessionLink, Table, Time, Wait, html } from "../widgets.js";
import { Chart, colourOf } from "./chart.js";

const RANGES = [
  ["1h", "Last hour"],
  ["6h", "Last 6 hours"],
  ["24h", "Last 24 hours"],
  ["today", "Today"],
];
const GROUPINGS = [
  ["agent", "By agent or handler"],
  ["scope", "By scope"],
];

const Tile = ({ title, value, note, to, alarms }) =>
  html`<${Link} class="tile ${alarms ? "alarm" : ""}" to=${to}><small>${title}</small><b>${count(value)}</b><small>
    ${note}</small><//>`;

function Tiles({ data: { time, workers, unrouted, backlog, busy, waits, oldest_turn, oldest_busy, dead_letters } }) {
  const { scopes } = useContext(Member);
  const age = (since) => (since == null ? "" : `oldest ${duration(Math.max(time - since, 0))}`);
  const kinds = Object.entries(waits).map(([kind, number]) => `${count(number)} ${kind}`);
  return html`<div class="tiles">
    ${workers !== null &&
    html`<${Tile} title="Workers" value=${workers} alarms=${!workers} note=${workers ? "" : "none is running"}
      to=${{ page: scopes ? "overview" : "system" }} />`}
    <${Tile} title="Unfinished turns" value=${backlog} note=${age(oldest_turn)} to=${{ page: "sessions" }} />
    <${Tile} title="Busy sessions" value=${busy} note=${age(oldest_busy)} to=${{ page: "sessions", state: "busy" }} />
    <${Tile} title="Waits" value=${sum(Object.values(waits))} note=${kinds.join(", ")}
      to=${{ page: "sessions", state: "waiting" }} />
    <${Tile} title="Unrouted events" value=${unrouted} to=${{ page: "events" }} />
    <${Tile} title="Dead letters" value=${dead_letters} alarms=${dead_letters > 0} to=${{ page: "dead" }} />
  </div>`;
}

function Stuck({ stuck }) {
  const element = useRef();
  const rows = useSteady(stuck, (each) => each.name, isInUse(element.current));
  const cells = ({ name, waits, time }) => [
    html`<${SessionLink} session=${name} />`,
    waits.slice(0, 3).map((wait) => html`<div><${Wait} wait=${wait} /></div>`),
    html`<${Time} at=${waits[0].since ?? time} />`,
  ];
  return html`<section ref=${element} class="stuck">
    <h2>Held up <small>the oldest of each kind</small></h2>
    <${Table} columns=${["Session", "Waits for", ["Since", "right"]]} rows=${rows} keyOf=${(each) => each.name}
      cells=${cells} empty="Nothing is held up." />
  </section>`;
}

function Failures({ failures }) {
  const cells = ({ handler, error, count: number, time }) => [
    html`<${Link} to=${{ page: "dead", q: handler }}>${handler}<//><div class="error">${error}</div>`,
    count(number),
    html`<${Time} at=${time} />`,
  ];
  const columns = ["Cause", ["Turns", "right"], ["Last", "right"]];
  return html`<section class="failures">
    <h2>Failures <small>dead letters, by cause</small></h2>
    <${Table} columns=${columns} rows=${failures} keyOf=${(each) => each.handler + each.cause} cells=${cells}
      empty="There are no dead letters." />
  </section>`;
}

function Groups({ groups, route }) {
  const [filter, other] = route.by === "scope" ? ["scope", "agent"] : ["handler", "scope"];
  const cells = ({ name, total }) => [
    html`<i class=${colourOf(
      { name },
      groups.findIndex((each) => each.name === name),
    )} />
      ${name ? html`<${Link} to=${{ ...route, [filter]: name, by: other }}>
        ${name}<//>` : name === null ? "all others" : "no scope"}`,
    ...[total.turns, total.failed].map(count),
    ...[total.p50, total.p95].map((seconds) => (seconds === null ? "" : duration(seconds))),
    count(total.tokens),
    html`${price(total)}${total.unfinished > 0 &&
      html`<div class="quiet">with ${plural(total.unfinished, "unfinished turn")} so far</div>`}`,
  ];
  const figures = ["Turns", "Failed", "Median", "95th percentile", "Tokens", "Cost"].map((title) => [title, "right"]);
  return html`<div class="groups">
    <${Table} columns=${[[route.by === "scope" ? "Scope" : "Handler", "key"], ...figures]} rows=${groups}
    keyOf=${(each) => String(each.name)} cells=${cells} /></div>`;
}

function Activity({ data: { chart, whole, sessions }, route }) {
  return html`<section>
    <div class="row heading">
      <h2>Turns that ended <small>and what unfinished ones have spent</small></h2>
      ${["handler", "scope"].map((name) => route[name] &&
        html`<${Link} class="chip" to=${{ ...route, [name]: "" }} title="Remove this filter">${route[name]} ×<//>`)}
      <${Filter} route=${route} name="by" label="Group" options=${GROUPINGS} />
      <${Filter} route=${route} name="range" label="Range" options=${RANGES} />
    </div>
    ${!whole &&
      html`<p class="notice">These figures are not complete yet: ${plural(sessions, "session")} read so far.</p>`}
    <div class="charts">
      <${Chart} title="Turns" chart=${chart} figure="turns" format=${count} isWhole />
      <${Chart} title="Event to end, 95th percentile" chart=${chart} figure="p95" format=${duration} adds=${false} />
      <${Chart} title="Tokens" chart=${chart} figure="tokens" format=${count} isWhole />
      <${Chart} title="Cost" chart=${chart} figure="cost" format=${dollars} summary=${price} />
    </div>
    ${chart.groups.length ? html`<${Groups} groups=${chart.groups} route=${route} />`
      : html`<${Empty}>No turn ended in this time.<//>`}
  </section>`;
}

export function Overview({ route }) {
  const { range, by, handler, scope } = route;
  const midnight = range === "today" ? new Date().setHours(0, 0, 0, 0) / 1000 : null;
  const { data, error } = useRoute("/api/overview", { range, by, handler, scope, midnight });
  return html`<section class="page">
    <h1>Overview</h1>
    <${Problem} error=${error} />
    ${
      data &&
      html`
      <${Tiles} data=${data} />
      <div class="pair"><${Stuck} stuck=${data.stuck} /><${Failures} failures=${data.failures} /></div>
      <${Activity} data=${data} route=${route} />
    `
    }
  </section>`;
}
