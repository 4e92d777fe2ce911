// One session: its conversation, and beside that one of its turns.
import { useRef, useState } from "preact/hooks";
import { get } from "../client.js";
import { count } from "../format.js";
import { isInUse, useLagging, useLoaded, useSteady } from "../live.js";
import { Question } from "../pages/approvals.js";
import { Action, Empty, Link, Problem, html } from "../widgets.js";
import { Composer } from "./composer.js";
import { CancelTurn, Exchange } from "./exchange.js";
import { Turn } from "./turn.js";

const RETARGET = 1500; // for which the button still names a turn that has ended, and not yet the next

// Finished turns are asked for once, and kept.
function useSession(session) {
  const finished = useRef([]);
  async function load(signal) {
    if (!session) return null;
    const last = finished.current.at(-1);
    const data = await get("/page/session", { session, after: last?.position }, signal);
    signal.throwIfAborted();
    const wasDeleted = last && (data.turns[0] ? data.turns[0].number <= last.number : data.status.turns < last.number);
    finished.current = [...(wasDeleted ? [] : finished.current), ...data.turns];
    return data;
  }
  async function loadEarlier() {
    const { turns } = await get("/page/session", { session, before: finished.current[0].position });
    if (!turns.length) throw new Error("The earlier turns are no longer kept.");
    finished.current = [...turns, ...finished.current];
  }
  const { data, error } = useLoaded(load, [session], { longestRest: 3000 });
  const unfinished = (data?.unfinished ?? []).map((turn, at) => ({ ...turn, number: data.status.turns + at + 1 }));
  const ended = finished.current.at(-1)?.number ?? 0;
  return {
    data,
    error,
    loadEarlier,
    turns: [...finished.current, ...unfinished.filter((turn) => turn.number > ended)],
  };
}

// The log follows its end, until the user scrolls away, opens something or selects text.
function useEnd() {
  const [log, follows] = [useRef(), useRef(true)];
  const keep = () =>
    follows.current && getSelection().isCollapsed && log.current?.scrollTo(0, log.current.scrollHeight);
  const onScroll = ({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) =>
    (follows.current = scrollHeight - scrollTop - clientHeight < 40);
  const onClick = ({ target }) => target.closest("summary, button") && (follows.current = false);
  return { watch: { ref: log, onScroll, onClick }, keep, resume: () => ((follows.current = true), keep()) };
}

function Cancel({ session, turns }) {
  const current = turns.find((turn) => turn.state);
  const target = useLagging(current && `${current.number} ${current.id}`, RETARGET);
  const [number, id] = target?.split(" ") ?? [];
  return (
    id &&
    html`<${CancelTurn} key=${id} session=${session} turn=${id} label="Cancel turn ${number}"
      disabled=${id !== current?.id} />`
  );
}

function Questions({ questions }) {
  const element = useRef();
  const shown = useSteady(questions, (each) => each.id, isInUse(element.current));
  return html`<div ref=${element} class="questions">
    ${shown.map((each) => html`<${Question} key=${each.id} question=${each} />`)}</div>`;
}

export function Session({ route: { session, turn: wanted } }) {
  const { data, error, turns, loadEarlier } = useSession(session);
  const end = useEnd();
  const [pinned, setPinned] = useState(null); // a turn that the user has begun to read stays when the next starts
  const latest = turns.findLast((turn) => turn.state !== "queued")?.number;
  const chosen = Number(wanted ?? pinned ?? latest);
  const unlisted = data?.details?.queued - turns.filter((turn) => turn.state === "queued").length;
  const scope = data?.status.scope;
  return html`<div class="session">
    <section class="chat">
      <div class="row title">
        <h1>${session ?? "New session"}</h1>
        ${scope && html`<small>scope <${Link} to=${{ page: "sessions", scope }}>${scope}<//></small>`}
        <${Cancel} session=${session} turns=${turns} />
      </div>
      <div class="log" ...${end.watch}>
        <${Problem} error=${error} />
        ${turns[0]?.number > 1 && html`<p class="row"><${Action} label="Earlier turns" run=${loadEarlier} /></p>`}
        ${turns.map((turn) => html`<${Exchange} key="${turn.number} ${turn.id}" session=${session} turn=${turn}
          details=${data.details} isChosen=${turn.number === chosen} onGrowth=${end.keep} />`)}
        ${unlisted > 0 && html`<p class="aside">and ${count(unlisted)} more in the queue</p>`}
        ${!turns.length && (data || !session) && html`<${Empty}>
          ${session ? "There is no such session. A message will start it." : "Send a message to start a session."}<//>`}
      </div>
      <${Questions} questions=${data?.questions ?? []} />
      <${Composer} session=${session} turns=${turns} onSent=${() => (end.resume(), setPinned(null))} />
    </section>
    <section class="detail" onClick=${() => setPinned(chosen || null)}>
      ${chosen ? html`<${Turn} key=${chosen} session=${session} number=${chosen}
        listed=${turns.find((turn) => turn.number === chosen)} isLoaded=${Boolean(data)} />`
        : html`<${Empty}>A turn's calls, context and commit appear here.<//>`}
    </section>
  </div>`;
}
