// Chooses the page from the address, and keeps it live.
import { follow } from "./client.js";
import { fill } from "./dom.js";
import { approvals, dead, stores, system } from "./pages.js";
import { sessions } from "./session.js";

const pages = { sessions, approvals, dead, stores, system };
const byId = (id) => document.getElementById(id);
let current, following;

function navigate() {
  const route = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (route.token) {
    sessionStorage.token = route.token;
    history.replaceState(null, "", "/");
  }
  const name = Object.hasOwn(pages, route.page) ? route.page : "sessions";
  byId("problem").hidden = true;
  for (const tab of document.querySelectorAll("header a")) tab.ariaCurrent = tab.hash === `#page=${name}` ? "page" : null;
  if (current?.name !== name) {
    current = { name, ...pages[name]() };
    fill(document.querySelector("main"), current.element);
  }
  current.open(route);
  following?.abort();
  following = new AbortController();
  follow(route.session ?? "", following.signal, receive);
}

function receive(update) {
  const offline = update.type === "offline";
  fill(byId("connection"), offline ? "offline" : "live").className = `state ${offline ? "failed" : "committed"}`;
  if (update.type === "changed") for (const id of ["approvals", "dead"]) fill(byId(id), update[id].length || "");
  if (!offline && update.type !== "output") current.refresh();
  current.receive?.(update);
}

addEventListener("hashchange", navigate);
addEventListener("unhandledrejection", (event) => (fill(byId("problem"), event.reason.message).hidden = false));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea")) return;
  event.preventDefault();
  document.querySelector("input[type=search]")?.focus();
});
setInterval(() => document.hidden || current.poll?.(), 5000);
navigate();
