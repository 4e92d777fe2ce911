// markdown-it parses, and its tokens become elements. HTML stays text, and no image is fetched.
import MarkdownIt from "markdown-it";
import { h } from "preact";
import { useMemo, useRef } from "preact/hooks";
import { html } from "./widgets.js";

const parser = new MarkdownIt({ html: true, linkify: true }).disable("entity"); // so that HTML is found, and left alone
const EMBEDDED = /^data:image\/(png|jpeg|gif|webp);base64,/;

function Outside({ href, children }) {
  if (!/^(https?|mailto):/i.test(href)) return html`<span title=${href}>${children}</span>`;
  return html`<a href=${href} title=${href} target="_blank" rel="noopener noreferrer">${children}</a>`;
}

function Enlargeable({ source, label }) {
  const dialog = useRef();
  return html`<button class="picture" aria-label="Enlarge ${label}" onClick=${() => dialog.current.showModal()}>
      <img src=${source} alt=${label} /></button>
    <dialog ref=${dialog} class="enlarged" aria-label=${label} onClick=${() => dialog.current.close()}>
      <button>Close</button><img src=${source} alt=${label} loading="lazy" /></dialog>`;
}

export function Picture({ source, label }) {
  if (EMBEDDED.test(source)) return html`<${Enlargeable} source=${source} label=${label || "an image"} />`;
  return html`<span class="unloaded">Image not loaded: <${Outside} href=${source}>
    ${label || source.slice(0, 200)}<//></span>`;
}

function leaf(token) {
  if (token.type === "inline") return elements(token.children);
  if (token.type === "image") return html`<${Picture} source=${token.attrGet("src")} label=${token.content} />`;
  if (token.type === "html_block") return html`<p class="written">${token.content.trimEnd()}</p>`;
  if (token.type === "code_inline") return html`<code>${token.content}</code>`;
  if (token.tag === "code") return html`<pre tabindex="0"><code>${token.content}</code></pre>`;
  return ["br", "hr"].includes(token.tag) ? h(token.tag) : token.content;
}

function branch(token, children) {
  if (token.hidden) return children;
  if (token.tag === "a") return html`<${Outside} href=${token.attrGet("href")}>${children}<//>`;
  if (token.tag === "table") return html`<div class="table" tabindex="0"><table>${children}</table></div>`;
  return h(
    token.tag,
    { start: token.attrGet("start"), class: token.attrGet("style")?.replace("text-align:", "") },
    children,
  );
}

function elements(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) open.push({ token, children: [] });
    const closed = token.nesting < 0 && open.pop();
    if (token.nesting <= 0) open.at(-1).children.push(closed ? branch(closed.token, closed.children) : leaf(token));
  }
  return open[0].children;
}

export const Markdown = ({ text }) =>
  useMemo(() => html`<div class="markdown">${elements(parser.parse(text, {}))}</div>`, [text]);
