// Drawing the parts of a conversation.
import { brief } from "../format.js";
import { Markdown, Picture } from "../markdown.js";
import { Code, Field, Fold, State, Value, html } from "../widgets.js";

export const STOPS = {
  refusal: ["refused", "The model refused, so this reply may be empty or unfinished."],
  max_tokens: ["cut off", "The model ran out of tokens, so this reply is unfinished."],
};

function Attachment({ block: { media_type = "", data, url, name } }) {
  if (media_type && !media_type.startsWith("image/"))
    return html`<span class="unloaded">Document: ${name || url || media_type}</span>`;
  return html`<${Picture} source=${data ? `data:${media_type};base64,${data}` : url} label=${name} />`;
}

function Call({ call, result, isFromRecord }) {
  const blocks =
    typeof result?.content === "string" ? [{ type: "text", text: result.content }] : (result?.content ?? []);
  const outcome = brief(blocks.map((block) => block.text ?? "[image]").join(" "));
  const summary = html`<b>${call?.name ?? "result"}</b>${result?.is_error &&
    html` <${State} is="failed" />`}${isFromRecord && html` <${State} is="from the record" />`}
    ${" "}${call && brief(call.arguments ?? {}, 80)}${result && ` → ${outcome}`}`;
  return html`<${Fold} summary=${summary}>
    ${call && html`<${Field} label="Arguments" value=${call.error ?? call.arguments ?? {}} />`}
    ${result && html`<h4>${result.is_error ? "Error" : "Result"}</h4>`}
    ${blocks.map((block) => (block.type === "image" ? html`<${Attachment} block=${block} />`
      : html`<${Code} value=${block.text} />`))}
  <//>`;
}

const DRAWN = {
  user: ({ text }) => html`<p class="said user">${text}</p>`,
  text: ({ text, retracted }) =>
    retracted
      ? html`<del class="said retracted">${text}</del>`
      : html`<div class="said assistant"><${Markdown} text=${text} /></div>`,
  thinking: ({ text, retracted }) =>
    html`<${Fold} class="step thinking ${retracted ? "retracted" : ""}"
      summary=${html`<b>thinking</b> ${brief(text) || "(hidden by the provider)"}`}><${Markdown} text=${text} /><//>`,
  image: ({ block, role }) => html`<div class="said ${role}"><${Attachment} block=${block} /></div>`,
  note: ({ text, tone }) => html`<p class="aside ${tone ?? ""}">${text}</p>`,
  call: Call,
  data: Value,
};

export function Parts({ parts }) {
  const counts = {};
  return parts.map(
    (part) =>
      html`<${DRAWN[part.kind]} key="${part.kind} ${(counts[part.kind] = (counts[part.kind] ?? 0) + 1)}" ...${part} />`,
  );
}

export const Stop = ({ stop }) =>
  Object.hasOwn(STOPS, stop) && html`<p class="aside stop"><${State} is=${STOPS[stop][0]} /> ${STOPS[stop][1]}</p>`;
