// One turn: its timeline, its context, its edge and its causes.
import { useState } from "preact/hooks";
import { count, date, duration, plural, price, sum } from "../format.js";
import { useRoute } from "../live.js";
import { Link, Problem, SessionLink, Table, TurnState, Value, html } from "../widgets.js";
import { Exchange } from "./exchange.js";
import { MakeCase, Steps } from "./fork.js";
import { Attempts, Timeline, waited } from "./timeline.js";

const KINDS = ["instructions", "tools", "user", "assistant", "tool calls", "tool results", "attachments"];

// The tokens and the cost, each if there is any.
export function spending(usage = []) {
  const used = (name) => sum(usage.map(({ amounts }) => amounts[name] ?? 0));
  const replies = usage.filter(({ amounts }) => "input_tokens" in amounts);
  const unpriced = replies.filter(({ amounts }) => amounts.input_tokens > 0 && !("cost" in amounts)).length;
  const cached = used("cache_read_tokens");
  const read = used("input_tokens") + cached + used("cache_write_tokens");
  const tokensIn = `${count(read)} tokens in${cached ? ` (${count(cached)} cached)` : ""}`;
  return [
    replies.length > 0 && `${tokensIn}, ${count(used("output_tokens"))} out`,
    (used("cost") > 0 || unpriced > 0) && price({ cost: used("cost"), unpriced }),
  ].filter(Boolean);
}

function facts({ record, attempts }) {
  const failures = attempts.filter((each) => each.error).length;
  const took = attempts.length
    ? duration(record.time - attempts[0].start)
    : `${duration(Math.max(record.time - record.event.time, 0))} from its event`;
  return [
    record.handler,
    waited(attempts) ? `${took}, of which it waited ${duration(waited(attempts))}` : took,
    failures > 0 && plural(failures, "failed attempt"),
    ...spending(record.usage),
    date(record.time),
  ];
}

function soFar(turn) {
  const spent = spending(turn?.usage);
  return [turn?.handler, spent.length > 0 && `${spent.join(" · ")} so far`].filter(Boolean).join(" · ");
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
  return html`<p class="notice">${hint}${record.copied_from &&
    html` It ran in <${SessionLink} session=${record.copied_from} turn=${record.number} />.`}</p>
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
  if (!turn || (error && !error.outage)) return html`<${Problem} error=${error} />`;
  const { record, context, forked, steps } = turn;
  return html`
    <div class="row title"><h1>Turn ${number}</h1>
      <${TurnState} is=${record?.status ?? listed?.state ?? "unfinished"} handler=${listed?.handler} /></div>
    <p class="quiet facts">${record ? facts(turn).filter(Boolean).join(" · ") : soFar(listed)}</p>
    ${forked && html`<p class="notice">It goes on from step ${forked.step} of
      ${" "}<${SessionLink} session=${forked.session} turn=${forked.turn} />.${" "}
      <${Link} to=${{ page: "compare", original: forked.session, at: forked.turn, fork: session, number }}>
        See them side by side<//></p>`}
    ${record && isLoaded && !listed && html`<${Exchange} session=${session} turn=${record} />`}
    <h2>Timeline</h2>
    ${turn.hint ? html`<${Unrecorded} turn=${turn} />`
      : html`<${Timeline} turn=${turn} session=${session} number=${number} />`}
    <${Attempts} turn=${turn} />
    ${steps.length > 0 && html`<${Steps} session=${session} number=${number} steps=${steps} />`}
    ${steps.length > 0 && record.status === "committed" && html`<${MakeCase} session=${session} number=${number} />`}
    ${(context.requests.length > 0 || context.kept_out > 0) && html`<${Context} context=${context} />`}
    ${record && html`<h2>What the edge committed</h2><${Committed} record=${record} edge=${turn.edge} />`}
    <${Causes} turn=${turn} isWhole=${allCauses} searchAll=${() => setAllCauses(true)} />
  `;
}
