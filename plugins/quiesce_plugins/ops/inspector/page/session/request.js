// A model's request as a conversation, newest first, with what has changed since the one before.
import { useState } from "preact/hooks";
import { count, plural } from "../format.js";
import { useRoute } from "../live.js";
import { Code, Fold, Problem, Value, html } from "../widgets.js";
import { Parts } from "./conversation.js";
import { addMessage } from "./parts.js";

function Changes({ changes, total }) {
  if (!changes) return html`<p class="quiet">No earlier request of this conversation is recorded.</p>`;
  const { had, added, tools, instructions, schema } = changes;
  const said = [
    added === null
      ? `the earlier messages were rewritten: there were ${count(had)}, and are ${count(total)}`
      : plural(added, "new message"),
    ...Object.entries(tools).map(([how, names]) => names.length > 0 && `tools ${how}: ${names.join(", ")}`),
    schema && "another output schema",
    instructions.length > 0 && "other instructions",
  ];
  const line = (text) => html`<span class=${{ "+": "good", "-": "bad" }[text[0]]}>${text}${"\n"}</span>`;
  return html`<p class="changes">Since the last request: ${said.filter(Boolean).join("; ")}.</p>
    ${instructions.length > 0 && html`<pre tabindex="0">${instructions.map(line)}</pre>`}`;
}

function Message({ message, number, isNew }) {
  const parts = [];
  addMessage(parts, message);
  return html`<li class=${isNew && "new"}><small>${number} · ${message.role}${isNew && " · new"}</small>
    <${Parts} parts=${parts} /></li>`;
}

export function Request({ session, number, call }) {
  const [limit, setLimit] = useState(10);
  const { data, error } = useRoute("/page/request", { session, number, call, limit }, { repeats: false });
  if (!data) return html`<${Problem} error=${error} />`;
  const {
    messages,
    count: total,
    changes,
    rest: { instructions, tools = [], output_schema },
  } = data;
  return html`<section class="request">
    <h4>Request <small>${plural(total, "message")}, newest first</small></h4>
    <${Changes} changes=${changes} total=${total} />
    <ul>${messages.map((message, at) => html`<${Message} key=${total - at} message=${message} number=${total - at}
      isNew=${at < changes?.added} />`)}</ul>
    ${messages.length < total && html`<p><button onClick=${() => setLimit(4 * limit)}>Earlier messages</button></p>`}
    ${instructions && html`<${Value} label="instructions" value=${instructions} />`}
    ${
      tools.length > 0 &&
      html`<${Fold}
        summary=${html`<b>${plural(tools.length, "tool")}</b> ${tools.map((tool) => tool.name).join(", ")}`}>
      ${tools.map((tool) => html`<${Value} label=${tool.name} value=${tool.description} whole=${tool} />`)}
    <//>`
    }
    ${output_schema && html`<h4>Output schema</h4><${Code} value=${output_schema} />`}
  </section>`;
}
