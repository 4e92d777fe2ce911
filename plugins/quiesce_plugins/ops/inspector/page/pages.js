// Approvals, dead letters, stores and the system.
import { get, post } from "./client.js";
import { brief, button, code, disclosure, empty, h, link, painter, state, table, when } from "./dom.js";

function page(title, load, draw) {
  const body = h("div");
  const paint = painter(body);
  let route;
  async function refresh() {
    const asked = route;
    const data = await load(asked);
    if (asked === route) paint([data, route], () => draw(data, route));
  }
  const open = (given) => ((route = given), refresh());
  return { element: h("section.page", h("h1", title), body), open, refresh };
}

const WORDING = {
  approval: ["Approve", "Deny", "Reason for a denial"],
  question: ["Answer", "Decline", "Your answer"],
  unknown: ["It happened", "It did not", "Its result, as JSON"],
};

export function question({ id, kind, tool, args, session, expires }) {
  const [yes, no, label] = WORDING[kind];
  const input = h("input", { placeholder: label, ariaLabel: label });
  const value = (approved) => (approved && kind === "unknown" ? JSON.parse(input.value || "null") : input.value || null);
  const answer = (approved) => () => post("/api/answer", { id, approved, answer: value(approved) });
  return h(
    "article.card.asking",
    h("h3", tool, state("waiting")),
    h("p.quiet", link({ session }, session), ` · expires ${when(expires)}`),
    code(args),
    h("div.row", input, button(yes, answer(true), "button.primary"), button(no, answer(false))),
  );
}

function letter({ id, session, handler, event, error, time, effects }) {
  const startOver = () =>
    (!effects.length || confirm(`This repeats: ${effects.join(", ")}`)) && post("/api/retry", { id, fresh: true });
  return h(
    "article.card",
    h("h3", handler, state("failed")),
    h("p.quiet", session && [link({ session }, session), " · "], when(time)),
    h("p.error", error),
    effects.length > 0 && h("p", `A retry does not repeat: ${effects.join(", ")}`),
    disclosure("details", `Event ${event.subject}`, () => code(event)),
    h(
      "div.row",
      button("Retry", () => post("/api/retry", { id }), "button.primary"),
      button("Start over", startOver),
      button("Discard", () => confirm("Discard this dead letter for good?") && post("/api/discard", { id })),
    ),
  );
}

const listOf = (title, key, draw, none) => () =>
  page(title, async () => (await get("/api/attention"))[key], (all) => (all.length ? all.map(draw) : empty(none)));

export const approvals = listOf("Approvals", "approvals", question, "Nothing is waiting for an answer.");
export const dead = listOf("Dead letters", "dead", letter, "There are no dead letters.");

export const stores = () =>
  page(
    "Stores",
    ({ collection = "", after = "" }) => get("/page/state", { collection, after }),
    ({ rows, next }, { collection = "" }) => {
      const into = (name, label) => link({ page: "stores", collection: name }, label);
      const steps = collection.split("/").filter(Boolean);
      const row = ({ key, keys, value }) =>
        keys ? [into(key, key), `${keys} keys`] : [key, disclosure("details", brief(value), () => code(value))];
      return [
        h("p", into("", "All keys"), steps.map((step, at) => [" / ", into(steps.slice(0, at + 1).join("/"), step)])),
        rows.length ? table(["Key", "Value"], rows.map(row)) : empty("Nothing is stored here."),
        next && h("p", link({ page: "stores", collection, after: next }, "Next page")),
      ];
    },
  );

export const system = () =>
  page(
    "System",
    () => get("/page/system"),
    ({ workers, plugins, mounts }) => [
      h("h2", "Workers"),
      workers.length
        ? table(["Id", "Host", "Process", "Handlers"], workers.map((w) => [w.id, w.host, w.pid, w.handlers.join(", ")]))
        : empty("No worker is running. Start one with: quiesce serve"),
      h("h2", "Plugins"),
      table(["Name", "State", "Source", "Error"], plugins.map((p) => [p.name, state(p.state), p.source, p.error])),
      h("h2", "Mounts"),
      table(["Name", "Contract", "Plugin"], mounts.map((m) => [m.name, m.contract, m.plugin])),
    ],
  );
