// Values as text.

// Characters that cannot be seen, or that turn the text after them around.
const HIDDEN = /[\u007f-\u009f\u00ad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
export const json = (value, indent) => JSON.stringify(value ?? null, null, indent).replace(HIDDEN, escaped);

export const text = (value) => (typeof value === "string" ? value : json(value, json(value).length > 70 ? 2 : 0));

// It never ends inside a word or a number, where the part would pass for the whole.
export function brief(value, most = 160) {
  const whole = typeof value === "string" ? value : json(value);
  return whole.length > most ? `${whole.slice(0, most + 1).replace(/[\w.]*$/, "")}…` : whole;
}

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const count = (number) => Math.round(number).toLocaleString();
export const plural = (number, noun) => `${count(number)} ${noun}${+number === 1 ? "" : "s"}`;

export function dollars(amount) {
  const digits = amount < 1 ? { maximumSignificantDigits: 3 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `$${(+amount).toLocaleString([], digits)}`;
}

// What a model with no price has cost is not known, and is never shown as nothing.
export function price({ cost, unpriced }) {
  if (!unpriced) return dollars(cost);
  return cost > 0 ? `${dollars(cost)} + unpriced` : "Unpriced";
}

export function duration(seconds) {
  const [unit, size] =
    [
      ["d", 86400],
      ["h", 3600],
      ["min", 60],
    ].find(([, size]) => seconds >= 2 * size) ?? (seconds < 1 ? ["ms", 0.001] : ["s", 1]);
  return `${(seconds / size).toFixed(seconds / size < 10 ? 1 : 0)} ${unit}`;
}

export const now = () => Date.now() / 1000;
export const date = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: "short" });

export function relative(time) {
  const seconds = Math.abs(now() - time);
  const length = duration(Math.max(seconds, 1)).replace(/\.\d/, "");
  return time > now() + 1 ? `in ${length}` : `${length} ago`;
}
