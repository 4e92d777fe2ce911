// The tabs, the page that the address names, and the status bar.
import { render } from "preact";
import { useEffect, useErrorBoundary, useRef, useState } from "preact/hooks";
import { keepToken, keepsDigits, token } from "./client.js";
import { count, plural } from "./format.js";
import { Member, Pulse, refresh, useListener, useRoute } from "./live.js";
import { Actions } from "./pages/actions.js";
import { Approvals } from "./pages/approvals.js";
import { Compare } from "./pages/compare.js";
import { DeadLetters } from "./pages/dead.js";
import { Events } from "./pages/events.js";
import { Overview } from "./pages/overview.js";
import { Sessions } from "./pages/sessions.js";
import { Stores } from "./pages/stores.js";
import { System } from "./pages/system.js";
import { Session } from "./session/session.js";
import { Link, Problem, html } from "./widgets.js";

const PAGES = {
  overview: ["Overview", Overview],
  sessions: ["Sessions", Sessions],
  approvals: ["Approvals", Approvals],
  dead: ["Dead letters", DeadLetters],
  events: ["Events", Events],
  stores: ["Stores", Stores],
  actions: ["Actions", Actions],
  system: ["System", System],
};

function readRoute() {
  const { token, ...route } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (token) {
    keepToken(token); // for this port's other tabs too
    history.replaceState(null, "", location.pathname);
    refresh();
  }
  return route;
}

function trouble(error, pulse) {
  if (error?.outage === "token" && !token()) return "You are not signed in. Reload the page, or open the link that quiesce ui printed.";
  if (error?.outage === "console" && !token()) return "The console does not answer.";
  if (error && !error.outage) return `The console has refused: ${error.message}`;
  if (error?.outage === "token")
    return "This link is out of date, since quiesce ui has been restarted. Open the link that it printed.";
  if (error?.outage === "console")
    return "quiesce ui does not answer. Start it again, and open the link that it prints.";
  if (error) return `The ledger does not answer: ${error.message}. What you see may be out of date.`;
  return pulse?.workers === 0 && "No worker is running. Start one with: quiesce serve";
}

function Page({ component, ...given }) {
  const [error] = useErrorBoundary(console.error);
  return error
    ? html`<section class="page"><${Problem} error=${error} /></section>`
    : html`<${component} ...${given} />`;
}

// A new key for each session that is opened. One that the first message has just started is the same visit.
function useVisit(session) {
  const visit = useRef({ number: 0, session }).current;
  const hasJustStarted = visit.session === undefined && session === visit.started;
  if (visit.session !== session && !hasJustStarted) visit.number += 1;
  if (visit.session !== session) Object.assign(visit, { session, started: null });
  return visit;
}

function App() {
  const [route, setRoute] = useState(readRoute);
  const { data: pulse, error } = useRoute("/page/pulse", {}, { longestRest: 1000 });
  const { data: member = {} } = useRoute("/page/member", {}, { repeats: false });
  const tabs = Object.entries(PAGES).filter(([page]) => page !== "system" || member.scopes === null);
  useListener("hashchange", () => setRoute(readRoute()));
  useEffect(() => void (error || refresh()), [Boolean(error)]);
  const isSession = Boolean(route.session) || route.page === "new";
  const isCompared = !isSession && route.page === "compare";
  const visit = useVisit(route.session);
  const tab = isSession || isCompared ? "sessions" : Object.hasOwn(PAGES, route.page) ? route.page : "overview";
  const page = isCompared ? ["compare", Compare] : [tab, PAGES[tab][1]];
  const [key, component] = isSession ? [visit.number, Session] : page;
  const problem = trouble(error, pulse);
  return html`<${Pulse.Provider} value=${{ ...pulse, outage: error?.outage }}><${Member.Provider} value=${member}>
    <header>
      <strong>quiesce</strong>
      <nav aria-label="Pages">
        ${tabs.map(
          ([page, [title]]) => html`<${Link} to=${{ page }} aria-current=${page === tab ? "page" : null}>
          ${title}${["approvals", "dead"].includes(page) &&
            html`<span class="count" id=${page}>${pulse?.[page] ? count(pulse[page]) : ""}</span>`}
        <//>`,
        )}
      </nav>
      <small id="member">${member.name && [member.name, member.role, member.scopes?.join(", ")].filter(Boolean).join(" · ")}</small>
    </header>
    <main class=${error && "stale"}>
      <${Page} key=${key} component=${component} route=${route} onStarted=${(name) => (visit.started = name)} />
    </main>
    <footer role="status" class=${problem && "trouble"}>
      ${problem || (pulse && html`<span class="state good">Live</span>${pulse.workers && ` · ${plural(pulse.workers, "worker")}`}`)}
    </footer>
  <//><//>`;
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea")) return;
  event.preventDefault();
  document.querySelector("input[type=search]")?.focus();
});
render(
  keepsDigits ? html`<${App} />` : html`<p class="empty">This browser would round long numbers. Use a newer one.</p>`,
  document.body,
);
