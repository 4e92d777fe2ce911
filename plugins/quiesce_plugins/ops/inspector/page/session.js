// The list of sessions, and one session's conversation.
import { get, post } from "./client.js";
import { address, brief, button, code, disclosure, empty, fill, h, link, painter, state, text, when } from "./dom.js";
import { question } from "./pages.js";
import { drawTurn } from "./turn.js";

function sessionList() {
  const search = h("input", { type: "search", placeholder: "Find a session  ( / )", ariaLabel: "Find a session" });
  const rows = h("div.scroll");
  const paint = painter(rows);
  let after = "", chosen, latest = 0;
  const turnTo = (name) => ((after = name), refresh());
  const row = (each) =>
    h(
      "a.session",
      { href: address({ session: each.name }), ariaCurrent: each.name === chosen ? "true" : null },
      h("span.row", h("b", each.name), state(each.state)),
      h("small", `${each.turns} ${each.turns === 1 ? "turn" : "turns"} · ${when(each.time)}`),
    );
  async function refresh(session = chosen) {
    chosen = session;
    const mine = ++latest;
    const { sessions, next } = await get("/api/sessions", { q: search.value, after });
    if (mine !== latest) return;
    paint([sessions, next, chosen], () => [
      sessions.length ? sessions.map(row) : empty("No sessions."),
      h("div.row", after && button("First page", () => turnTo("")), next && button("Next page", () => turnTo(next))),
    ]);
  }
  search.oninput = () => turnTo("");
  return { element: h("aside", h("div.row", search, link({ page: "sessions" }, "New")), rows), refresh };
}

function block(role, part) {
  if (part.type === "text") return h(`p.said.${role}`, part.text);
  const [label, value] = {
    tool_call: [`→ ${part.name}`, part.arguments],
    tool_result: [part.is_error ? "← error" : "← result", part.content],
    thinking: ["thinking", part.text],
  }[part.type] ?? [part.type, part];
  return disclosure("details.step", [h("b", label), " ", brief(value)], () => code(value));
}

const prompt = (event) =>
  event.subject === "message" ? h("p.said.user", text(event.data)) : block("user", { ...event, type: event.subject });

function exchange(turn) {
  const messages = (turn.log ?? []).filter((entry) => entry.kind === "message" && Array.isArray(entry.data?.content));
  const said = messages.map(({ data }) => data.content.map((part) => block(data.role === "user" ? "user" : "assistant", part)));
  return [
    said.length ? said : [prompt(turn.event), turn.result != null && code(turn.result)],
    turn.error && h("p.error", turn.error),
  ];
}

export function sessions() {
  const list = sessionList();
  const [title, past, asking, live, detail] = ["div.title", "div", "div", "div.live", "section.detail"].map((s) => h(s));
  const [paintTitle, paintPast, paintAsking, paintDetail] = [title, past, asking, detail].map(painter);
  const log = h("div.scroll.log", past, live, asking);
  const handler = h("select", { ariaLabel: "Handler" }, h("option", "agent:default"));
  const input = h("textarea", { rows: 2, placeholder: "Send a message", ariaLabel: "Message" });
  const sendButton = button("Send", send, "button.primary");
  const form = h("div.composer", input, h("div.row", handler, sendButton));
  let route = {}, latest = 0, streaming, lastHandler, ended = new Set();

  get("/page/system").then(({ mounts, workers }) => {
    const mounted = mounts.filter((mount) => mount.contract === "Handler").map((mount) => mount.name);
    const all = new Set([handler.value, ...mounted, ...workers.flatMap((worker) => worker.handlers)]);
    fill(handler, [...all].map((name) => h("option", name)));
  });
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendButton.click();
  };

  async function send() {
    const data = input.value;
    if (!data.trim()) return;
    const { session } = await post("/api/send", { handler: handler.value, data, session: route.session });
    if (input.value === data) input.value = "";
    location.hash = address({ session });
    refresh();
  }

  function keepingEnd(change) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    change();
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  function receive(update) {
    if (ended.has(update.turn)) return;
    if (update.type === "started") fill(live);
    if (update.type !== "output") return;
    streaming = update.turn;
    keepingEnd(() => {
      if (update.kind !== "text") return update.kind.startsWith("tool_") && live.append(block("assistant", update.data));
      if (!live.lastChild?.matches(".said")) live.append(h("p.said.assistant"));
      live.lastChild.append(text(update.data));
    });
  }

  async function refresh() {
    const { session, turn, before } = route, mine = ++latest;
    list.refresh(session ?? null);
    if (!session) {
      paintTitle(null, () => h("h1", "New session"));
      paintPast(null, () => empty("Send a message to start a session, or choose one from the list."));
      paintAsking(null, () => []);
      return paintDetail(null, () => empty("A turn's calls, context and commit appear here."));
    }
    const query = { session, ...(before && { before }) };
    const [{ status, turns }, { approvals }] = await Promise.all([get("/api/session", query), get("/api/attention")]);
    if (mine !== latest) return;
    const last = status.turns + (status.turn ? 1 : 0), number = Number(turn ?? last);
    if (status.handler && status.handler !== lastHandler) {
      if (![...handler.options].some((option) => option.value === status.handler)) handler.append(h("option", status.handler));
      handler.value = lastHandler = status.handler;
    }
    const heading = (at, how) =>
      h("a.turn", { href: address({ ...query, turn: at }), ariaCurrent: at === number ? "true" : null }, `Turn ${at}`, state(how));
    paintTitle([session, status.scope, status.turn], () => [
      h("h1", session),
      status.scope && h("span.quiet", `scope ${status.scope}`),
      status.turn && button("Cancel turn", () => post("/api/cancel", { session })),
    ]);
    ended = new Set(turns.map((each) => each.id).filter((id) => id !== status.turn));
    keepingEnd(() => {
      if (ended.has(streaming)) fill(live);
      paintPast([query, turns.length, status, number], () => [
        turns[0]?.number > 1 && h("p", link({ session, before: turns[0].number }, "Earlier turns")),
        turns.map((each) => [heading(each.number, each.status), exchange(each)]),
        before ? h("p", link({ session }, "Latest turns")) : status.turn && [heading(last, status.state), prompt(status.event)],
      ]);
      const open = approvals.filter((each) => [each.session, each.origin].includes(session));
      paintAsking(open, () => open.map(question));
    });
    const shown = number ? await get("/page/turn", { session, number }) : null;
    if (mine === latest) paintDetail(shown, () => (shown ? drawTurn(shown, number) : empty("This session has no turns.")));
  }

  function open(given) {
    if (given.session !== route.session) fill(live);
    route = given;
    refresh();
  }

  const element = h("div.sessions", list.element, h("section.chat", title, log, form), detail);
  return { element, open, refresh, receive, poll: () => list.refresh() };
}
