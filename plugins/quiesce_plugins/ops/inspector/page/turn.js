// One turn: its timeline, its context, its causes and its edge.
import { brief, code, disclosure, empty, field, h, link, state, table, when } from "./dom.js";

const KINDS = ["instructions", "tools", "user", "assistant", "tool calls", "tool results"];
const duration = (seconds) => (seconds < 1 ? `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(1)} s`);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function bar(selector, left, width, title = "") {
  const element = h(selector, { title });
  Object.assign(element.style, { marginLeft: `${left * 100}%`, width: `${width * 100}%` });
  return element;
}

function frameContent({ kind, name, effect, attempt, args, done, error, result, writes = {}, child }) {
  const program = name === "compose" && typeof args?.code === "string";
  return [
    h("p.quiet", `effect ${effect} · attempt ${attempt}`, child && [" · ", link({ session: child[0] }, "child session")]),
    args && (kind === "model" ? field("Request that the model saw", args.request) : program ? field("Program", args.code) : field("Arguments", args)),
    error ? field("Error", error.message) : done ? field("Result", result) : h("p.quiet", "It has no outcome."),
    Object.keys(writes).length > 0 && field("Staged writes", writes),
  ];
}

function timeline({ id, frames, attempts }) {
  // Attempts are laid end to end, or a wait of days would leave no room for the calls.
  const spans = attempts.map(({ start, end }) => end - start), whole = sum(spans) || 1;
  const below = Map.groupBy(frames, (frame) => frame.parent);
  function row(frame, depth) {
    const timed = frame.start != null && frame.end != null, taken = frame.end - frame.start;
    const offset = sum(spans.slice(0, frame.attempt - 1)) + frame.start - attempts[frame.attempt - 1].start;
    const name = h("span.name", frame.name, frame.error && state("failed"));
    name.style.paddingLeft = `${depth * 16}px`;
    const colour = frame.error ? "bad" : frame.kind === "model" ? "k0" : frame.effect === "none" ? "k2" : "k4";
    const track = h("span.track", timed && bar(`i.${colour}`, offset / whole, taken / whole));
    return [
      disclosure("details.frame", [name, track, h("small", timed && duration(taken))], () => frameContent(frame)),
      (below.get(frame.id) ?? []).map((child) => row(child, depth + 1)),
    ];
  }
  if (!frames.length) return empty("No calls are recorded.");
  const key = [["k0", "model"], ["k2", "no effect"], ["k4", "effect"]].map(([colour, label]) => h("span", h(`i.${colour}`), label));
  return [h("div.frames", (below.get(id) ?? []).map((frame) => row(frame, 0))), h("div.legend", key)];
}

function contextChart({ requests, kept_out }) {
  const totals = requests.map(({ tokens }) => sum(Object.values(tokens))), most = Math.max(1, kept_out, ...totals);
  const line = (label, bars, total) => h("div.line", h("span", label), h("span.stack", bars), h("small", total.toLocaleString()));
  const stack = (tokens) => KINDS.map((kind, at) => tokens[kind] > 0 && bar(`i.k${at}`, 0, tokens[kind] / most, `${kind}: ${tokens[kind]}`));
  const last = requests.at(-1)?.tokens;
  return [
    h("h2", "Context", h("small", "estimated tokens")),
    requests.map(({ tokens }, at) => line(`Request ${at + 1}`, stack(tokens), totals[at])),
    kept_out > 0 && line("Kept out", bar("i.kept", 0, kept_out / most, "results that only a program saw"), kept_out),
    last && h("div.legend", KINDS.map((kind, at) => h("span", h(`i.k${at}`), `${kind} ${last[kind] ?? 0}`))),
  ];
}

const entry = (label, value, whole = value) => disclosure("details.step", [h("b", label), " ", brief(value)], () => code(whole));

function committed({ record, edge }) {
  if (record.status !== "committed") return [h("p.error", record.error), h("p.quiet", "Only the log and the usage were kept.")];
  return [
    (record.wrote ?? []).map((key) => entry(`wrote ${key}`, edge?.writes[key] ?? "")),
    edge ? edge.events.map((event) => entry(`emitted ${event.subject}`, event.data)) : (record.emitted ?? []).map((id) => entry("emitted", id)),
    (record.children ?? []).map(([session]) => h("p", "Started ", link({ session }, session))),
    entry("result", record.result),
    record.log && entry("log", `${record.log.length} entries`, record.log),
  ];
}

export function drawTurn(turn, number) {
  const { record, attempts, causes, origin, context, hint } = turn;
  const used = (name) => sum((record?.usage ?? []).map(({ amounts }) => amounts[name] ?? 0));
  const facts = record && [
    record.handler,
    attempts.length > 0 && duration(sum(attempts.map(({ start, end }) => end - start))),
    attempts.length > 1 && `${attempts.length} attempts`,
    record.usage && `${used("input_tokens") + used("cache_read_tokens") + used("cache_write_tokens")} tokens in, ${used("output_tokens")} out`,
    used("cost") > 0 && `$${used("cost").toFixed(4)}`,
    when(record.time),
  ];
  return [
    h("div.title", h("h1", `Turn ${number}`), state(record?.status ?? "unfinished")),
    facts && h("p.quiet", facts.filter(Boolean).join(" · ")),
    h("h2", "Timeline"),
    hint ? [h("p.card", `This turn was not recorded. ${hint}`), table(["Call", "Made by", "Times", "Result bytes"], record.calls ?? [])] : timeline(turn),
    (context.requests.length > 0 || context.kept_out > 0) && contextChart(context),
    record && [h("h2", "What the edge committed"), committed(turn)],
    h("h2", "Caused by"),
    origin && h("p", "A turn of ", link({ session: origin.session }, origin.session)),
    causes[0].cause && h("p.quiet", `${causes[0].cause}: a direct message, or an event that is no longer in the log`),
    causes.map((event, at) => entry(`${at ? "↳ " : ""}${event.subject}`, event.data, event)),
  ];
}
