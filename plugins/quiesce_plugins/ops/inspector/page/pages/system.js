// The workers, and the plugins that each says it runs.
import { useRef } from "preact/hooks";
import { plural } from "../format.js";
import { useRoute } from "../live.js";
import { Fold, Problem, State, Table, html } from "../widgets.js";

const label = (worker) => `${worker.host} ${worker.id.slice(0, 6)}`;

function Plugins({ workers, own }) {
  // A plugin keeps its row once it has been seen, so that an unload shows as one.
  const seen = useRef(new Set()).current;
  for (const name of [...own.map((each) => each.name), ...workers.flatMap((each) => Object.keys(each.plugins))])
    seen.add(name);
  const sources = new Map(own.map((each) => [each.name, each.source]));
  const isBundled = (name) => sources.get(name)?.startsWith("quiesce_plugins.");
  const isWell = (name) => workers.every(({ plugins, errors }) => plugins[name] === "active" && !errors[name]);
  function state({ plugins, errors }, name) {
    if (!Object.keys(plugins).length) return html`<${State} is="not reported" />`;
    return html`<${State} is=${plugins[name] ?? "not loaded"} />
      ${errors[name] &&
        html`<div class="error">${plugins[name] === "active" && "It runs on, but a reload failed: "}
        ${errors[name]}</div>`}`;
  }
  const table = (names) =>
    html`<${Table} columns=${[["Plugin", "whole"], ...workers.map(label)]} rows=${names} keyOf=${String}
      cells=${(name) => [name, ...workers.map((each) => state(each, name))]} />`;
  const { true: quiet = [], false: notable = [] } = Object.groupBy(
    [...seen].sort(),
    (name) => Boolean(isBundled(name)) && isWell(name),
  );
  return html`<section class="plugins">
    <h2>Plugins <small>as each worker reports them</small></h2>
    ${notable.length > 0 && table(notable)}
    <${Fold} class="more" summary="${plural(quiet.length, "bundled plugin")}, active on every worker">
      ${table(quiet)}<//>
  </section>`;
}

function Prefetch({ rules }) {
  const figures = ["Made", "Hits", "Asked again", "Failed", "Wasted tokens", "Calls saved", "Saved"];
  const cells = (each) => [
    each.agent,
    html`<code>${each.rule}</code>`,
    ...[each.made, each.hits, each.asked_again, each.failed, each.wasted_tokens, each.saved_calls].map(String),
    each.saved_dollars === null ? "unpriced" : `$${each.saved_dollars.toFixed(4)}`,
  ];
  return html`<section class="prefetch">
    <h2>Read ahead <small>hits, waste and savings are estimates</small></h2>
    <${Table} columns=${["Agent", ["Rule", "half"], ...figures.map((name) => [name, "right"])]} rows=${rules}
      keyOf=${(each) => `${each.agent} ${each.rule}`} cells=${cells} />
  </section>`;
}

function Mounts({ workers }) {
  const all = workers.flatMap(({ mounts }) =>
    Object.entries(mounts).flatMap(([plugin, contracts]) =>
      Object.entries(contracts).flatMap(([contract, names]) => names.map((name) => [name, contract, plugin])),
    ),
  );
  const rows = [...Map.groupBy(all, (mount) => JSON.stringify(mount))];
  const cells = ([, same]) => [...same[0], `${same.length} of ${workers.length}`];
  const unlisted = Math.max(0, ...workers.map((each) => each.unlisted));
  return html`<section class="mounts">
    <h2>Mounts <small>as each worker reports them</small></h2>
    ${workers.length === 0 && html`<p class="quiet">Not known, since no worker is running.</p>`}
    ${workers.length > 0 && html`<${Fold} class="more" summary=${plural(rows.length, "mount")}>
      <${Table} columns=${["Name", "Contract", "Plugin", ["Workers", "right"]]} rows=${rows} keyOf=${([key]) => key}
        cells=${cells} />
      ${unlisted > 0 && html`<p class="quiet">A worker has ${plural(unlisted, "more mount")} than it reports.</p>`}
    <//>`}
  </section>`;
}

export function System() {
  const { data, error } = useRoute("/page/system");
  if (!data) return html`<section class="page"><h1>System</h1><${Problem} error=${error} /></section>`;
  const workers = data.workers.toSorted((one, other) => label(one).localeCompare(label(other)));
  const workerCells = ({ id, host, pid, handlers }) => [
    html`<code>${id}</code>`,
    host,
    pid,
    html`<${Fold} class="more" summary=${plural(handlers.length, "handler")}>${handlers.join(", ")}<//>`,
  ];
  return html`<section class="page">
    <h1>System</h1>
    <section class="workers">
      <h2>Workers</h2>
      <${Table} columns=${[["Id", "whole"], "Host", "Process", ["Handlers", "half"]]} rows=${workers}
        keyOf=${(each) => each.id} cells=${workerCells} empty="No worker is running. Start one with: quiesce serve" />
    </section>
    ${workers.length > 0 && html`<${Plugins} workers=${workers} own=${data.plugins} />`}
    ${data.prefetch.length > 0 && html`<${Prefetch} rules=${data.prefetch} />`}
    <${Mounts} workers=${workers} />
  </section>`;
}
