// One turn: its timeline, its context, its edge and its causes.
import { useState } from "preact/hooks";
import { count, date, dollars, duration, plural, sum } from "../format.js";
import { useRoute } from "../live.js";
import { Problem, SessionLink, Table, TurnState, Value, html } from "../widgets.js";
import { Exchange } from "./exchange.js";
import { Attempts, Timeline, waited } from "./timeline.js";

const KINDS = ["instructions", "tools", "user", "assistant", "tool calls", "tool results"];

function facts({ record, attempts }) {
  const used = (name) => sum((record.usage ?? []).map(({ amounts }) => amounts[name] ?? 0));
  const [cached, failures] = [used("cache_read_tokens"), attempts.filter((each) => each.error).length];
  const read = used("input_tokens") + cached + used("cache_write_tokens");
  const tokensIn = `${count(read)} tokens in${cached ? ` (${count(cached)} cached)` : ""}`;
  const took = attempts.length
    ? duration(record.time - attempts[0].start)
    : `${duration(Math.max(record.time - record.event.time, 0))} from its event`;
  return [
    record.handler,
    waited(attempts) ? `${took}, of which it waited ${duration(waited(attempts))}` : took,
    failures > 0 && plural(failures, "failed attempt"),
    record.usage?.some(({ amounts }) => "input_tokens" in amounts) &&
      `${tokensIn}, ${count(used("output_tokens"))} out`,
    used("cost") > 0 && dollars(used("cost")),
    date(record.time),
  ];
}

function Context({ context: { requests, kept_out } }) {
  const totals = requests.map(({ tokens }) => sum(Object.values(tokens)));
  const most = Math.max(1, kept_out, ...totals);
  const bar = (kind, tokens, title) =>
    tokens > 0 &&
    html`<i class=${kind} title="${title}: ${count(tokens)}" style=${{ width: `${(100 * tokens) / most}%` }} />`;
  const line = (label, bars, total) =>
    html`<div class="line"><span>${label}</span><span class="stack">${bars}</span><small>${count(total)}</small></div>`;
  const last = requests.at(-1)?.tokens;
  return html`
    <h2>Context <small>estimated tokens</small></h2>
    ${requests.map(({ tokens }, at) =>
      line(
        `Request ${at + 1}`,
        KINDS.map((kind, at) => bar(`k${at}`, tokens[kind], kind)),
        totals[at],
      ),
    )}
    ${kept_out > 0 && line("Kept out", bar("kept", kept_out, "results that only a program saw"), kept_out)}
    ${last && html`<div class="legend">
      ${KINDS.map((kind, at) => html`<span><i class="k${at}" />${kind} ${count(last[kind] ?? 0)}</span>`)}</div>`}
  `;
}

function Committed({ record, edge }) {
  if (record.status !== "committed")
    return html`<p class="error">${record.error}</p><p class="quiet">Only the log and the usage were kept.</p>`;
  const emitted =
    edge?.events.map((event) => [event.subject, event.data]) ?? (record.emitted ?? []).map((id) => ["", id]);
  return html`
    ${(record.wrote ?? []).map((key) => html`<${Value} label="wrote ${key}" value=${edge?.writes[key] ?? ""} />`)}
    ${emitted.map(([subject, data]) => html`<${Value} label="emitted ${subject}" value=${data} />`)}
    ${(record.children ?? []).map(([session]) => html`<p>Started <${SessionLink} session=${session} /></p>`)}
    <${Value} label="result" value=${record.result} />
    ${record.log && html`<${Value} label="log" value=${plural(record.log.length, "record")} whole=${record.log} />`}
  `;
}

function Causes({ turn: { origin, causes }, isWhole, searchAll }) {
  const missing = causes[0].cause;
  const search = html`<button onClick=${searchAll}>Search the whole log</button>`;
  const where = isWhole ? "that is no longer in the log" : html`further back. ${search}`;
  return html`
    <h2>Caused by</h2>
    ${origin && html`<p>A turn of <${SessionLink} session=${origin.session} /></p>`}
    ${missing && html`<p class="quiet"><code>${missing}</code>: a direct message, or an event ${where}</p>`}
    ${causes.map((event, at) =>
      html`<${Value} key=${event.id} label="${at ? "↳ " : ""}${event.subject}"
        value=${event.data} whole=${event} />`)}
  `;
}

function Unrecorded({ turn: { hint, record } }) {
  const columns = ["Call", "Made by", ["Times", "right"], ["Result bytes", "right"]];
  const cells = ([name, caller, times, bytes]) => [name, caller, count(times), count(bytes)];
  return html`<p class="notice">This turn was not recorded. ${hint}</p>
    ${record.calls && html`<${Table} columns=${columns} rows=${record.calls} keyOf=${String} cells=${cells} />`}`;
}

// `listed` is the turn as the conversation has it, if it does.
export function Turn({ session, number, listed, isLoaded }) {
  const [allCauses, setAllCauses] = useState(false);
  const { data: turn, error } = useRoute(
    "/page/turn",
    { session, number, all_causes: allCauses },
    { repeats: Boolean(listed?.state) },
  );
  if (!turn) return html`<${Problem} error=${error} />`;
  const { record, context } = turn;
  return html`
    <div class="row title"><h1>Turn ${number}</h1>
      <${TurnState} is=${record?.status ?? listed?.state ?? "unfinished"} handler=${listed?.handler} /></div>
    <p class="quiet facts">${record ? facts(turn).filter(Boolean).join(" · ") : listed?.handler}</p>
    ${record && isLoaded && !listed && html`<${Exchange} session=${session} turn=${record} />`}
    <h2>Timeline</h2>
    ${turn.hint ? html`<${Unrecorded} turn=${turn} />`
      : html`<${Timeline} turn=${turn} session=${session} number=${number} />`}
    <${Attempts} turn=${turn} />
    ${(context.requests.length > 0 || context.kept_out > 0) && html`<${Context} context=${context} />`}
    ${record && html`<h2>What the edge committed</h2><${Committed} record=${record} edge=${turn.edge} />`}
    <${Causes} turn=${turn} isWhole=${allCauses} searchAll=${() => setAllCauses(true)} />
  `;
}
