// Every element is made here. Strings become text nodes, so nothing is ever parsed as markup.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function text(value) {
  if (typeof value === "string") return value;
  const line = JSON.stringify(value ?? null);
  return line.length <= 70 ? line : JSON.stringify(value, null, 2);
}

export const brief = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null)).slice(0, 160);
export const code = (value) => h("pre", { tabIndex: 0 }, text(value));
export const field = (label, value) => [h("h4", label), code(value)];
export const state = (name) => h(`span.state.${name}`, name);
export const empty = (message) => h("p.empty", message);
export const when = (time) =>
  time ? new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "";
export const address = (route) => `#${new URLSearchParams(route)}`;
export const link = (route, ...children) => h("a", { href: address(route) }, ...children);

// The content is built when it is first opened, since a request can be large.
export function disclosure(selector, summary, content) {
  const details = h(selector, h("summary", summary));
  details.addEventListener("toggle", () => details.append(h("div.inside", content())), { once: true });
  return details;
}

export function button(label, action, selector = "button") {
  const element = h(selector, { type: "button" }, label);
  element.onclick = async () => {
    element.disabled = true;
    try {
      await action();
    } finally {
      element.disabled = false;
    }
  };
  return element;
}

export function table(columns, rows) {
  const head = h("tr", columns.map((name) => h("th", name)));
  return h("table", h("thead", head), h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", [cell]))))));
}

// Draws again only if the data has changed, which keeps the focus and whatever is open or half typed.
export function painter(element) {
  let painted;
  return (data, draw) => {
    const now = JSON.stringify(data);
    if (now === painted) return;
    painted = now;
    const focused = element.contains(document.activeElement) && document.activeElement.href;
    fill(element, draw());
    if (focused) [...element.querySelectorAll("a")].find((each) => each.href === focused)?.focus();
  };
}
