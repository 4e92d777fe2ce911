// One turn in a conversation, from queued to ended.
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { listen, post } from "../client.js";
import { refresh, useListener } from "../live.js";
import { Action, Code, Link, Time, TurnState, Wait, html } from "../widgets.js";
import { Parts, Stop } from "./conversation.js";
import { addOutput, partsOfEvent, partsOfLog } from "./parts.js";

// What the running attempt has shown, from its start. A hidden tab lets go, since a browser has few connections.
function useOutput(session, turn) {
  const [output, setOutput] = useState({ parts: [] });
  const [isHidden, setHidden] = useState(document.hidden);
  useListener("visibilitychange", () => setHidden(document.hidden));
  useEffect(() => {
    if (!turn || isHidden) return;
    const stop = new AbortController();
    let timer;
    async function follow() {
      let parts = [],
        hasEnded = false;
      const receive = (updates) => {
        for (const update of [updates].flat()) {
          if (update.type === "started") parts = [];
          if (update.type === "output") addOutput(parts, update);
          hasEnded ||= ["committed", "failed"].includes(update.type);
        }
        setOutput({ parts });
      };
      await listen("/page/output", { session, turn }, stop.signal, receive).catch(() => {});
      if (hasEnded) refresh();
      else if (!stop.signal.aborted) timer = setTimeout(follow, 1000);
    }
    follow();
    return () => (stop.abort(), clearTimeout(timer));
  }, [turn, isHidden]);
  return output.parts;
}

function partsOf(turn, output) {
  const logged = partsOfLog(turn.log ?? []);
  const hasSpoken = logged.some((part) => !["note", "data"].includes(part.kind));
  if (turn.state === "running" && output.length) return [...partsOfEvent(turn.event), ...output];
  return hasSpoken ? logged : [...partsOfEvent(turn.event), ...logged, ...(turn.state ? output : [])];
}

function Holdups({ details: { waits, errors } }) {
  return html`
    ${errors.map(({ time, error }) =>
      html`<p class="aside bad">An attempt failed <${Time} at=${time} />: ${error}</p>`)}
    ${waits.slice(0, 5).map(
      (wait) => html`<p class="aside">
      It waits for <${Wait} wait=${wait} />${wait.since && html` · began <${Time} at=${wait.since} />`}
        ${wait.until && html` · ends <${Time} at=${wait.until} />`}
    </p>`,
    )}
  `;
}

export function CancelTurn({ session, turn, label, disabled }) {
  const [isDone, setDone] = useState(false);
  const cancel = async () => setDone(await post("/api/cancel", { session, turn }));
  return html`<${Action} label=${label} target=${session} run=${cancel} disabled=${disabled || Boolean(isDone)} />`;
}

// `turn` is a record, which has a `status`, or an unfinished turn, which has a `state`.
export function Exchange({ session, turn, details, isChosen, onGrowth, onChosen }) {
  const output = useOutput(session, ["running", "waiting"].includes(turn.state) && turn.id);
  useLayoutEffect(() => void onGrowth?.());
  const parts = partsOf(turn, output);
  const isAgents = turn.log?.some((entry) => entry.kind === "message");
  const result = isAgents ? turn.result?.output : turn.result;
  const state = turn.is_cancelled ? "cancelled" : (turn.status ?? turn.state);
  const heading = html`Turn ${turn.number} <${TurnState} is=${state} handler=${turn.handler} />`;
  return html`<article class="exchange">
    <div class="turn">
      ${turn.state === "queued" ? html`<span>${heading}</span>`
        : html`<${Link} to=${{ session, turn: turn.number }} aria-current=${isChosen ? "true" : null}
          onClick=${onChosen}>${heading}<//>`}
      <small>${turn.handler} · <${Time} at=${turn.time ?? turn.event.time} /></small>
      ${state === "queued" &&
        html`<${CancelTurn} key=${turn.id} session=${session} turn=${turn.id} label="Cancel turn ${turn.number}" />`}
    </div>
    <${Parts} parts=${parts} />
    ${result != null && html`<${Code} value=${result} />`}
    ${isAgents && html`<${Stop} stop=${turn.result?.stop} />`}
    ${turn.error && html`<p class="error">${turn.error}</p>`}
    ${turn.state && details?.turn === turn.id && html`<${Holdups} details=${details} />`}
  </article>`;
}
