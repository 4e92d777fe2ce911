// Turns that failed for good, by cause. Each action names the failures that were on the page when it was pressed.
import { useRef, useState } from "preact/hooks";
import { post } from "../client.js";
import { count, plural } from "../format.js";
import { useRoute, useSteady } from "../live.js";
import { Action, Empty, Filter, Fold, Problem, SessionLink, State, Time, Value, html } from "../widgets.js";

const names = (calls) => [...new Set(calls)].join(", ");

function Consequences({ effects, calls, undone }) {
  if (undone) return html`<p class="quiet">Its effects have been undone, so it can only start over.</p>`;
  return [
    effects.length > 0 && html`<p class="quiet">A retry does not repeat: ${names(effects)}</p>`,
    calls.length > 0 && html`<p class="quiet">A plain retry gets the recorded failure of ${names(calls)} again.</p>`,
  ];
}

const Report = ({ words, done, left, reasons }) =>
  html`<span role="status">${words} ${count(done)}.${left > 0 && ` Left ${count(left)}: ${reasons.join("; ")}`}</span>`;

function stateOf({ gone, successor, isCut }) {
  if (!gone) return "failed";
  if (successor) return "failed again";
  return isCut ? "no longer listed" : "none left";
}

function Letter({ letter: { id, session, event, error, time, effects, failed_calls, undone, gone }, latest }) {
  const [outcome, setOutcome] = useState(null);
  const act = (route, more, words) => async () => {
    await post(route, { id, time, ...more });
    setOutcome(words);
  };
  const failedAgain = latest?.time > time;
  const shared = { target: `${id}${session ? ` of ${session}` : ""}`, disabled: Boolean(outcome || gone) };
  return html`<li class="letter ${shared.disabled ? "gone" : ""}">
    <div class="row">
      ${session ? html`<${SessionLink} session=${session} />` : "It reached no session"}
      <small><code>${id}</code> · <${Time} at=${time} /></small>
      ${shared.disabled &&
        html`<${State} is=${failedAgain ? "failed again" : (outcome ?? "no longer a dead letter")} />`}
    </div>
    <p class="error">${failedAgain ? latest.error : error}</p>
    <${Consequences} effects=${effects} calls=${failed_calls} undone=${undone} />
    <${Value} label=${event.subject} value=${event.data} whole=${event} />
    <div class="row">
      ${!undone && html`<${Action} label="Retry" run=${act("/api/retry", {}, "retried")} ...${shared} />`}
      ${failed_calls.length > 0 && !undone &&
        html`<${Action} label="Call again" run=${act("/api/retry", { again: true }, "retried")}
        warning="This makes the call to ${names(failed_calls)} again. Go on?" ...${shared} />`}
      <${Action} label="Start over" run=${act("/api/retry", { fresh: true }, "retried")}
        warning=${effects.length > 0 && `This repeats: ${names(effects)}. Go on?`} ...${shared} />
      <${Action} label="Discard" run=${act("/api/discard", {}, "discarded")}
        warning="Discard dead letter ${shared.target} for good?" ...${shared} />
    </div>
  </li>`;
}

function Group({ group: { handler, cause, error, count: number, time, letters, gone }, q, era, latest, isCut }) {
  const [outcome, setOutcome] = useState(null);
  const shown = useSteady(gone ? [] : letters, (each) => `${each.id} ${each.time}`, true, era);
  const all = (action, words) => async () =>
    setOutcome({ words, time, ...(await post("/page/dead", { action, handler, cause, through: time, q })) });
  const [many, isSpent] = [plural(number, "dead letter"), gone || (outcome && outcome.time >= time && !outcome.left)];
  const shared = { target: `${many} of ${handler}`, disabled: Boolean(isSpent) };
  const calls = names(letters.flatMap((each) => each.failed_calls));
  const successor = gone && letters.map((each) => latest.get(each.id)).find(Boolean);
  const list = html`<ul>
    ${shown.map((each) =>
      html`<${Letter} key="${each.id} ${each.time}" letter=${each} latest=${latest.get(each.id)} />`)}
    ${number > letters.length && !gone &&
      html`<li class="quiet">and ${count(number - letters.length)} newer ones. Search to find one.</li>`}
  </ul>`;
  const bulk = html`<div class="row">
    <${Action} label="Retry all" run=${all("retry", "Retried")} primary ...${shared} />
    ${calls && html`<${Action} label="Call all again" run=${all("again", "Retried")} ...${shared}
      warning="This makes the failed call to ${calls} again, for ${many}. Go on?" />`}
    <${Action} label="Discard all" run=${all("discard", "Discarded")} ...${shared}
      warning="Discard ${shared.target} for good?" />
    ${outcome && html`<${Report} ...${outcome} />`}
  </div>`;
  const [beganAlone] = useState(number === 1);
  const wasMany = useRef(false);
  wasMany.current ||= number > 1; // the row stays as the group shrinks, with its report
  return html`<article class="card ${gone ? "gone" : ""}">
    <h3>
      ${handler || "the router"}
      <${State} is=${stateOf({ gone, successor, isCut })} />
      ${!gone && html`<small>${many} · last <${Time} at=${time} /></small>`}
    </h3>
    ${beganAlone ? list : html`<p class="error">${successor?.error ?? error}</p>`}
    ${wasMany.current && bulk}
    ${!beganAlone && html`<${Fold} class="letters" summary="Each one">${list}<//>`}
  </article>`;
}

export function DeadLetters({ route }) {
  const [cleared, setCleared] = useState(0);
  const { data, asked, error } = useRoute("/page/dead", { q: route.q });
  const [era, keyOf] = [`${asked} ${cleared}`, (group) => `${group.handler} ${group.cause}`];
  const groups = useSteady(data?.groups ?? [], keyOf, true, era);
  const latest = new Map(data?.groups.flatMap((group) => group.letters).map((letter) => [letter.id, letter]));
  return html`<section class="page narrow">
    <h1>Dead letters</h1>
    <div class="row filters">
      <${Filter} route=${route} name="q" label="A handler, session, id or error" />
      <button onClick=${() => setCleared(cleared + 1)}>Clear finished</button>
    </div>
    <${Problem} error=${error} />
    ${groups.map((group) => html`<${Group} key=${keyOf(group)} group=${group} q=${data.q} era=${era} latest=${latest}
      isCut=${data.count > data.groups.length} />`)}
    ${data?.count === 0 &&
      html`<${Empty}>${route.q ? "No dead letter fits this search." : "There are no dead letters."}<//>`}
    ${data?.count > data?.groups.length &&
      html`<p>${plural(data.count - data.groups.length, "rarer cause")} left out. Search to find one.</p>`}
  </section>`;
}
