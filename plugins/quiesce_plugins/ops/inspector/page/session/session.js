// One session: its conversation, and beside that one of its turns.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { get } from "../client.js";
import { count } from "../format.js";
import { isInUse, useLagging, useLoaded, useSteady } from "../live.js";
import { Question } from "../pages/approvals.js";
import { Action, Empty, Link, Problem, html } from "../widgets.js";
import { Composer } from "./composer.js";
import { CancelTurn, Exchange } from "./exchange.js";
import { Turn } from "./turn.js";

const RETARGET = 1500; // for which the button still names a turn that has ended, and not yet the next

// Finished turns are asked for once, and kept for as long as the ledger keeps them. `era` counts their removals.
function useSession(session) {
  const finished = useRef([]);
  const era = useRef(0);
  const [, redraw] = useState();
  async function load(signal) {
    if (!session) return null;
    const last = finished.current.at(-1);
    const data = await get("/page/session", { session, after: last?.position }, signal);
    signal.throwIfAborted();
    const kept = finished.current.filter((turn) => data.first != null && turn.position >= data.first);
    if (kept.length < finished.current.length) era.current += 1;
    finished.current = [...kept, ...data.turns];
    return data;
  }
  async function loadEarlier(beforeDrawing) {
    const { turns } = await get("/page/session", { session, before: finished.current[0].position });
    if (!turns.length) throw new Error("The earlier turns are no longer kept.");
    beforeDrawing();
    redraw((finished.current = [...turns, ...finished.current]));
  }
  const { data, error } = useLoaded(load, [session], { longestRest: 3000 });
  const unfinished = (data?.unfinished ?? []).map((turn, at) => ({ ...turn, number: data.status.turns + at + 1 }));
  const ended = finished.current.at(-1)?.number ?? 0;
  return {
    data,
    error,
    era: era.current,
    loadEarlier,
    turns: [...finished.current, ...unfinished.filter((turn) => turn.number > ended)],
  };
}

// Call the result before turns are put in above those that show. Those then stay where they are.
function usePlace(log, firstTurn) {
  const place = useRef();
  useLayoutEffect(() => {
    if (place.current) log.current.scrollTop += place.current.element.getBoundingClientRect().top - place.current.top;
    place.current = null;
  }, [firstTurn]);
  return () => {
    const element = log.current.querySelector(".exchange");
    place.current = { element, top: element.getBoundingClientRect().top };
  };
}

function nothing(session, status) {
  if (!session) return "Send a message to start a session.";
  if (status.version > 0) return "This session has been deleted, erased or has expired. A message will start it anew.";
  return "There is no such session. A message will start it.";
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
  const current = turns.find((turn) => turn.state && !turn.is_cancelled);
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

export function Session({ route: { session, turn: wanted }, onStarted }) {
  const { data, error, era, turns, loadEarlier } = useSession(session);
  const end = useEnd();
  const keepPlace = usePlace(end.watch.ref, turns[0]?.number);
  const detail = useRef();
  const showDetail = () => detail.current.scrollIntoView({ block: "nearest" }); // in a narrow window it is below
  useEffect(() => void (wanted && showDetail()), [wanted]);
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
        ${turns[0]?.number > 1 &&
          html`<p class="row"><${Action} label="Earlier turns" run=${() => loadEarlier(keepPlace)} needs="viewer" /></p>`}
        ${turns.map((turn) => html`<${Exchange} key="${turn.number} ${turn.id}" session=${session} turn=${turn}
          details=${data.details} isChosen=${turn.number === chosen} onGrowth=${end.keep} onChosen=${showDetail} />`)}
        ${unlisted > 0 && html`<p class="aside">and ${count(unlisted)} more in the queue</p>`}
        ${!turns.length && (data || !session) && html`<${Empty}>${nothing(session, data?.status)}<//>`}
      </div>
      <${Questions} questions=${data?.questions ?? []} />
      <${Composer} session=${session} turns=${turns} isLoaded=${Boolean(data) || !session} onStarted=${onStarted}
        onSent=${() => (end.resume(), setPinned(null))} />
    </section>
    <section ref=${detail} class="detail" onClick=${() => setPinned(chosen || null)}>
      ${chosen ? html`<${Turn} key="${chosen} ${era}" session=${session} number=${chosen}
        listed=${turns.find((turn) => turn.number === chosen)} isLoaded=${Boolean(data)} />`
        : html`<${Empty}>A turn's calls, context and commit appear here.<//>`}
    </section>
  </div>`;
}
