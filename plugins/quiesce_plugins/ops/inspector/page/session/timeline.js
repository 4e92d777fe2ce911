// A turn's calls over time, and how each of its attempts ended.
import { duration, sum } from "../format.js";
import { Empty, Field, Fold, SessionLink, State, Wait, html } from "../widgets.js";
import { Parts, STOPS, Stop } from "./conversation.js";
import { addMessage, partsOfLog } from "./parts.js";
import { Request } from "./request.js";

const LEGEND = [
  ["k0", "model"],
  ["k2", "no effect"],
  ["k4", "effect"],
  ["bad", "failed"],
  ["gap", "waiting, not to scale"],
];

const gapsOf = (attempts) =>
  attempts
    .slice(1)
    .map(({ start }, at) => ({
      start: +attempts[at].end,
      end: Math.max(start, attempts[at].end),
      isWait: attempts[at].waits.length > 0,
    }));
export const waited = (attempts) => sum(gapsOf(attempts).map(({ start, end, isWait }) => (isWait ? end - start : 0)));

// From a time to its share of the width. A gap takes no more room than all the work, or a wait of days would hide that.
function scaleOf(attempts) {
  const work = sum(attempts.map(({ start, end }) => end - start)) || 1e-6;
  const squeezed = (time) =>
    sum(
      gapsOf(attempts).map(
        ({ start, end }) => (Math.min(Math.max(time, start), end) - start) * (1 - Math.min(work / (end - start), 1)),
      ),
    );
  const offset = (time) => time - attempts[0].start - squeezed(time);
  return (time) => offset(time) / (offset(+attempts.at(-1).end) || 1);
}

function Outcome({ frame: { done, error, place, result }, isReply }) {
  if (error) return html`<${Field} label=${place ? `Error, at ${place}` : "Error"} value=${error.message} />`;
  if (!done) return html`<p class="quiet">It has no outcome.</p>`;
  if (!(isReply && result?.message)) return html`<${Field} label="Result" value=${result} />`;
  const parts = [];
  addMessage(parts, result.message);
  return html`<h4>Reply</h4><${Parts} parts=${parts} /><${Stop} stop=${result.stop} />`;
}

function Inside({ frame, hasRequest, session, number }) {
  const { id, name, effect, args, writes = {}, child } = frame;
  const isProgram = name === "compose" && typeof args?.code === "string";
  return html`
    <p class="quiet">effect ${effect}${child && html` · started <${SessionLink} session=${child[0]} />`}</p>
    ${!hasRequest && args &&
      html`<${Field} label=${isProgram ? "Program" : "Arguments"} value=${isProgram ? args.code : args} />`}
    <${Outcome} frame=${frame} isReply=${hasRequest} />
    ${Object.keys(writes).length > 0 && html`<${Field} label="Staged writes" value=${writes} />`}
    ${hasRequest && html`<${Request} session=${session} number=${number} call=${id} />`}
  `;
}

function Track({ frame: { start, end, error, kind, effect }, attempts, x }) {
  const bar = (colour, from, to) =>
    html`<i class=${colour} style=${{ left: `${100 * x(from)}%`, width: `${100 * (x(to) - x(from))}%` }} />`;
  const colour = error ? "bad" : kind === "model" ? "k0" : effect === "none" ? "k2" : "k4";
  const gaps = gapsOf(attempts).filter((gap) => gap.start >= start && gap.end <= end);
  return html`<span class="track">
    ${start != null && end != null && [bar(colour, +start, +end), gaps.map((gap) => bar("gap", gap.start, gap.end))]}
    </span>`;
}

export function Timeline({ turn: { id, record, frames, attempts, context }, session, number }) {
  if (!frames.length)
    return html`<${Empty}>${record ? "It made no call." : "Its calls appear when it ends or waits."}<//>`;
  const [below, x] = [Map.groupBy(frames, (frame) => frame.parent), scaleOf(attempts)];
  const requests = new Set(context.requests.map((each) => each.frame));
  function rows(frame, depth) {
    const failovers = partsOfLog(
      (frame.log ?? []).filter((entry) => entry.kind === "failover" && frame.kind === "model"),
    );
    const mark = frame.error ? "failed" : frame.kind === "model" && STOPS[frame.result?.stop]?.[0];
    const taken = !frame.done
      ? record
        ? "stopped"
        : "waiting"
      : frame.start != null && frame.end != null && duration(frame.end - frame.start);
    const summary = html`
      <span class="called" style=${{ paddingLeft: `${depth * 14}px` }}>${frame.name}
        ${mark && html` <${State} is=${mark} />`}</span>
      <${Track} frame=${frame} attempts=${attempts} x=${x} />
      <small>${taken}</small>
    `;
    return [
      html`<div key=${frame.id}>
        <${Fold} class="frame" summary=${summary}>
          <${Inside} frame=${frame} hasRequest=${requests.has(frame.id)} session=${session} number=${number} /><//>
        <${Parts} parts=${failovers} />
      </div>`,
      ...(below.get(frame.id) ?? []).flatMap((child) => rows(child, depth + 1)),
    ];
  }
  return html`
    <div class="frames">${(below.get(id) ?? []).flatMap((frame) => rows(frame, 0))}</div>
    <div class="legend">${LEGEND.map(([colour, label]) => html`<span><i class=${colour} />${label}</span>`)}</div>
  `;
}

// A turn that goes on after a wait runs again from the top. That is no failure, so it is not counted as one.
export function Attempts({ turn: { attempts, record } }) {
  if (attempts.length < 2 && !attempts[0]?.error) return null;
  function ending({ end, error, waits }, next) {
    if (error) return html`<span class="error">${error}</span>`;
    if (waits.length)
      return html`then ${next ? `waited ${duration(next.start - end)}` : "waits"} for <${Wait} wait=${waits[0]} />
        ${waits.length > 1 && ` and ${waits.length - 1} more`}`;
    return next ? "then ran again, since it could not commit as it was" : (record?.status ?? "");
  }
  return html`<h2>Each run</h2><ol class="attempts">
    ${attempts.map((each, at) =>
      html`<li>${duration(each.end - each.start)} · ${ending(each, attempts[at + 1])}</li>`)}
  </ol>`;
}
