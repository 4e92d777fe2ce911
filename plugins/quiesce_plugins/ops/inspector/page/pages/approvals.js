// What turns are waiting for a person to answer. A card stays in its place once it is answered.
import { useRef, useState } from "preact/hooks";
import { parse, post } from "../client.js";
import { brief, count, json } from "../format.js";
import { useRoute, useSteady } from "../live.js";
import { Action, Empty, Filter, For, Problem, SessionLink, State, Time, html, onEnter } from "../widgets.js";

const WORDING = {
  approval: { yes: "Approve", no: "Deny", label: "Reason for a denial", done: ["denied", "approved"] },
  question: { yes: "Answer", no: "Decline", label: "Your answer", done: ["declined", "answered"] },
  unknown: { yes: "It happened", no: "It did not", label: "Its result, as JSON", done: ["answered", "answered"] },
};

function answerOf(kind, approved, typed) {
  if (kind !== "unknown" || !approved) return typed || null;
  try {
    return parse(typed || "null");
  } catch {
    throw new Error("The result is not JSON. Text needs quotes around it.");
  }
}

const Arguments = ({ args }) =>
  html`<dl class="arguments">${Object.entries(args).map(([name, value]) =>
    html`<dt>${json(name).slice(1, -1)}</dt><dd>${json(value, 2)}</dd>`)}</dl>`;

export function Question({ question }) {
  const { id, kind, tool, args, session, origin, scope, asked, expires, subject, prompt, gone } = question;
  const { yes, no, label, done } = WORDING[kind];
  const [typed, setTyped] = useState("");
  const [outcome, setOutcome] = useState(null);
  const yesButton = useRef();
  const answer = (approved) => async () => {
    await post("/api/answer", { id, approved, answer: answerOf(kind, approved, typed) });
    setOutcome(done[+approved]);
  };
  const isText = kind === "question" && typeof args.question === "string";
  const isClosed = Boolean(outcome || gone);
  const target = isText ? brief(args.question, 80) : `${tool} ${brief(args, 80)}`;
  const title = { question: "A question", unknown: `Did ${tool} happen? It was interrupted.` }[kind] ?? tool;
  return html`<article class="card ${isClosed ? "gone" : "asking"}">
    <h3>${title} <${State} is=${outcome ?? (gone ? "no longer open" : "waiting")} /></h3>
    <p class="quiet">
      ${scope ? html`Scope <b>${scope}</b>` : "No scope"} · in <${SessionLink} session=${origin} />
      ${session !== origin && html`, by <${SessionLink} session=${session} />`}
      ${asked != null && html` · asked <${Time} at=${asked} />`} · expires <${Time} at=${expires} />
    </p>
    ${(subject || prompt) && html`<blockquote>${subject && html`<code>${subject}</code> `}${prompt}</blockquote>`}
    ${isText ? html`<p class="asked">${args.question}</p>` : html`<${Arguments} args=${args} />`}
    <${For} role="approver"><div class="row">
      <input placeholder=${label} aria-label=${label} value=${typed} readonly=${isClosed}
        onInput=${(event) => setTyped(event.target.value)}
        onKeyDown=${onEnter(() => kind === "question" && yesButton.current.click())} />
      <${Action} label=${yes} target=${target} run=${answer(true)} needs="approver"
        disabled=${isClosed || (kind === "question" && !typed.trim())} buttonRef=${yesButton} primary />
      <${Action} label=${no} target=${target} run=${answer(false)} disabled=${isClosed} needs="approver" />
    </div><//>
  </article>`;
}

export function Approvals({ route }) {
  const [limit, setLimit] = useState(50);
  const [cleared, setCleared] = useState(0);
  const { data, asked, error } = useRoute("/page/approvals", { q: route.q, limit });
  const questions = useSteady(data?.questions ?? [], (each) => each.id, true, `${asked} ${cleared}`);
  return html`<section class="page narrow">
    <h1>Approvals</h1>
    <div class="row filters">
      <${Filter} route=${route} name="q" label="A tool, session, scope or argument" />
      <button disabled=${!questions.some((each) => each.gone)}
        onClick=${() => setCleared(cleared + 1)}>Clear finished</button>
    </div>
    <${Problem} error=${error} />
    ${questions.map((each) => html`<${Question} key=${each.id} question=${each} />`)}
    ${data?.count === 0 &&
      html`<${Empty}>${route.q ? "Nothing that waits fits this search." : "Nothing is waiting for an answer."}<//>`}
    ${data?.count > limit && html`<p class="row">${count(data.count - limit)} more. ${limit < 1000 &&
      html`<button onClick=${() => setLimit(limit + 50)}>Show more</button>`}</p>`}
  </section>`;
}
