// Going on from a step of an agent's turn, and keeping a turn as an evaluation case.
import { useRef, useState } from "preact/hooks";
import { get, post } from "../client.js";
import { brief, json } from "../format.js";
import { useRole, useRoute } from "../live.js";
import { Action, Code, Problem, address, html } from "../widgets.js";

function Effects({ effects, reruns, repeat, setRepeat }) {
  if (!effects.length) return html`<p class="quiet">From here on, the session made no effect.</p>`;
  const toggle = (name) => (event) =>
    setRepeat(event.target.checked ? [...repeat, name] : repeat.filter((each) => each !== name));
  const fate = ({ name, arguments: given }) => {
    if (repeat.some((each) => reruns[each].includes(name))) return "It runs again";
    return given === null ? "Its arguments were not kept, so it is refused" : "It is answered from the record";
  };
  return html`<h4>Effects that the session made from here on</h4>
    <ul class="effects">${effects.map((effect) => html`<li>
      <code>${effect.name} ${effect.arguments && json(effect.arguments)}</code>
      ${effect.is_later && html` <small>in a later turn</small>`}
      ${effect.caller && html` <small>in ${effect.caller}</small>`}
      ${effect.failed && html` <small>outcome unknown</small>`}
      <div class="row"><small>${fate(effect)} if it is asked for.</small>
        <label><input type="checkbox" checked=${repeat.includes(effect.name)} onChange=${toggle(effect.name)} />
          ${" "}Repeat ${effect.name}</label></div>
    </li>`)}</ul>`;
}

function ForkForm({ session, number, step, earlier }) {
  const { data, error } = useRoute("/page/effects", { session, number, step }, { repeats: false });
  const [repeat, setRepeat] = useState([]);
  const [name, setName] = useState(() => `${session}-fork-${crypto.randomUUID().slice(0, 4)}`);
  const results = useRef({}).current;
  const correct = (call) => (event) => {
    if (event.target.value === call.result) delete results[call.id];
    else results[call.id] = event.target.value;
  };
  async function fork() {
    const { turn } = await post("/api/fork", { session, new: name, turn: number, step, results, repeat });
    location.hash = address({ page: "compare", original: session, at: number, fork: name, number: turn });
  }
  if (!data) return html`<${Problem} error=${error} />`;
  return html`<div class="card fork">
    <${Effects} effects=${data.effects} reruns=${data.reruns} repeat=${repeat} setRepeat=${setRepeat} />
    ${earlier.length > 0 && html`<h4>Results before this step <small>edit one to correct it</small></h4>`}
    ${earlier.map((call) => html`<label class="result"><code>${call.name} ${brief(call.arguments, 80)}</code>
      <textarea rows="2" defaultValue=${call.result} onInput=${correct(call)} /></label>`)}
    <div class="row">
      <input aria-label="New session" value=${name} onInput=${(event) => setName(event.target.value)} />
      <${Action} label="Fork" target=${`step ${step}`} run=${fork} primary />
    </div>
  </div>`;
}

export function Steps({ session, number, steps }) {
  const [chosen, setChosen] = useState(null);
  const mayFork = useRole("operator");
  const summary = ({ text, calls }) => calls.map((call) => call.name).join(", ") || (text ?? "no reply came");
  const callsBefore = (end) =>
    steps.slice(0, end).flatMap((step, at) => step.calls.map((call) => ({ ...call, id: `${call.id}@${at + 1}` })));
  return html`<h2>Steps ${mayFork && html`<small>a new session can go on from any of them</small>`}</h2>
    <ul class="steps">${steps.map((each, at) => html`<li key=${at}>
      <div class="row"><span><b>${at + 1}</b> ${brief(summary(each), 90)}</span>
        ${mayFork && html`<button aria-expanded=${chosen === at} onClick=${() => setChosen(chosen === at ? null : at)}>
          Go on from step ${at + 1}</button>`}</div>
      ${chosen === at && html`<${ForkForm} session=${session} number=${number} step=${at + 1}
        earlier=${callsBefore(at)} />`}
    </li>`)}</ul>`;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function MakeCase({ session, number }) {
  const [made, setMade] = useState(null);
  const file = `${session.replace(/[^\w.-]+/g, "-")}-${number}.jsonl`;
  async function make() {
    const found = await get("/page/case", { session, number });
    download(file, `${json(found)}\n`);
    setMade(found);
  }
  return html`<div class="case">
    <div class="row"><${Action} label="Make an evaluation case" target=${session} run=${make} needs="viewer" />
      ${made && html`<small>Downloaded. Run it with <code>quiesce eval ${file}</code></small>`}</div>
    ${made && html`<${Code} value=${made} />`}
  </div>`;
}
