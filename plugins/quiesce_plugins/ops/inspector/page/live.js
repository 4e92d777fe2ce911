// Keeping a page up to date without moving what the user is working on.
import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { get } from "./client.js";

// What the status bar last heard: `workers`, their `handlers`, and any `outage`.
export const Pulse = createContext({});

// Who is looking: `name`, `role`, and `scopes`, which is null for all. The server enforces what the page only hides.
export const Member = createContext({});
const ROLES = ["viewer", "approver", "operator"];
export const useRole = (role) => ROLES.indexOf(useContext(Member).role) >= ROLES.indexOf(role);

export const refresh = () => dispatchEvent(new Event("refresh"));

export function useListener(type, listener, inputs = []) {
  useEffect(() => {
    addEventListener(type, listener);
    return () => removeEventListener(type, listener);
  }, inputs);
}

// Calls `load` again and again while the tab is in view, less often if it is slow, and at once after `refresh()`.
// An answer that has been overtaken is dropped. The last good one stays through an error.
export function useLoaded(load, inputs, { repeats = true, longestRest = 10_000 } = {}) {
  const asked = JSON.stringify(inputs);
  const [loaded, setLoaded] = useState({});
  const [round, setRound] = useState(0);
  useListener("refresh", () => setRound((round) => round + 1));
  useEffect(() => {
    const stop = new AbortController();
    let timer;
    async function look() {
      const began = performance.now();
      const outcome = await load(stop.signal).then(
        (data) => ({ data, asked, error: null }),
        (error) => ({ error }),
      );
      if (stop.signal.aborted) return;
      setLoaded((before) => ({ ...before, ...outcome }));
      const rest = Math.min(Math.max(1000, 5 * (performance.now() - began)), longestRest);
      if ((repeats || outcome.error?.outage) && !document.hidden) timer = setTimeout(look, rest);
    }
    look();
    return () => (stop.abort(), clearTimeout(timer));
  }, [asked, round, repeats]);
  return { ...loaded, isBehind: loaded.asked !== asked };
}

export const useRoute = (route, query = {}, options = {}) =>
  useLoaded((signal) => get(route, query, signal), [route, query], options);

export const isInUse = (element) => Boolean(element?.matches(":hover") || element?.contains(document.activeElement));

// While `holds`, items keep their places: one that has left is marked as `gone`, and a new one goes last.
// A change of `era`, such as another search, starts the list afresh.
export function useSteady(items, keyOf, holds, era) {
  const kept = useRef({ era, items: [] });
  const now = new Map(items.map((item) => [keyOf(item), item]));
  const before = holds && kept.current.era === era ? kept.current.items : [];
  const steady = new Map(before.map((item) => [keyOf(item), now.get(keyOf(item)) ?? { ...item, gone: true }]));
  kept.current = { era, items: [...new Map([...steady, ...now]).values()] };
  return kept.current.items;
}

// A value that waits a moment before it changes from one thing to another.
export function useLagging(value, lag) {
  const [lagging, setLagging] = useState(value);
  useEffect(() => {
    const timer = setTimeout(setLagging, lagging == null ? 0 : lag, value);
    return () => clearTimeout(timer);
  }, [value]);
  return lagging ?? value;
}
