// The ledger's keys as folders. Values that are objects get a column for each field.
import { useRef } from "preact/hooks";
import { isNumber } from "../client.js";
import { brief, count, json } from "../format.js";
import { isInUse, useRoute, useSteady } from "../live.js";
import { Code, Filter, Fold, Link, Problem, Table, html } from "../widgets.js";

const OPERATORS = ["contains", "==", "!=", "<", "<=", ">", ">="].map((each) => [each]);
const PAGING = ["after", "thorough"];
const MOST_COLUMNS = 12;
const SHORT = 60;

const isRecord = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const into = (collection) => ({ page: "stores", collection });

function Cell({ value }) {
  if (value === undefined) return null;
  // Text is in quotes only where it could pass for something else.
  const isPlain =
    typeof value === "string" &&
    /^\p{L}/u.test(value) &&
    json(value) === `"${value.trim()}"` &&
    !["true", "false", "null"].includes(value);
  const shown = isPlain ? value : json(value);
  if (shown.length <= SHORT || isNumber(value)) return html`<span class=${isPlain ? "" : "literal"}>${shown}</span>`;
  return html`<${Fold} summary=${brief(shown, SHORT)}><${Code} value=${value} /><//>`;
}

function nothing({ key, value }) {
  if (key) return "There is no such key here.";
  return value ? "No row fits." : "Nothing is stored here.";
}

function Rows({ rows, route, empty }) {
  const fields = [...new Set(rows.flatMap(({ value }) => (isRecord(value) ? Object.keys(value) : [])))];
  const valued = rows.filter((row) => row.size != null);
  const isTable =
    fields.length > 0 &&
    fields.length <= MOST_COLUMNS &&
    valued.every(({ value }) => value === undefined || isRecord(value));
  const columns = isTable ? fields : ["Value"];
  const valueOf = ({ value }, field) =>
    !isTable ? value : value && Object.hasOwn(value, field) ? value[field] : undefined;
  const isNumeric = (field) =>
    isTable && valued.every((row) => valueOf(row, field) == null || isNumber(valueOf(row, field)));
  function cells(row) {
    if (row.size == null)
      return [html`<${Link} to=${into(row.key)} title=${row.name}>${row.name}<//>`, ...columns.map(() => null)];
    const name = html`<${Link} to=${{ ...into(route.collection), key: row.name }} title=${row.name}>${row.name}<//>`;
    if (row.value === undefined)
      return [name, ...columns.map((_, at) => at === 0 && html`<small>${count(row.size)} bytes: open its key</small>`)];
    return [name, ...columns.map((field) => html`<${Cell} value=${valueOf(row, field)} />`)];
  }
  const titles = columns.map((field) => [field, isNumeric(field) ? "right" : ""]);
  return html`<${Table} columns=${[["Key", "key"], ...titles]} rows=${rows} keyOf=${(row) => row.key} cells=${cells}
    empty=${empty} />`;
}

export function Stores({ route }) {
  const { collection = "", after, key, field, op, value, thorough } = route;
  const { data, asked, error, isBehind } = useRoute(
    "/page/state",
    { collection, after, key, field, op, value, thorough },
    { repeats: !thorough },
  );
  const list = useRef();
  const holds = isInUse(list.current) || Boolean(list.current?.querySelector("details[open]"));
  const rows = useSteady(data?.rows ?? [], (row) => row.key, holds, asked);
  const steps = collection.split("/").filter(Boolean);
  const stoppedEarly = data?.next && value && data.rows.length < 50;
  return html`<section class="page">
    <h1>Stores ${isBehind && !error && html`<small>reading…</small>`}</h1>
    <p class="crumbs">
      <${Link} to=${into("")}>All keys<//>
        ${steps.map((step, at) => html` / <${Link} to=${into(steps.slice(0, at + 1).join("/"))}>${step}<//>`)}
    </p>
    <div class="row filters" key=${collection}>
      <${Filter} route=${route} name="key" label="Look up a key" paging=${PAGING} />
      <${Filter} route=${route} name="field" label="Field" paging=${[...PAGING, "key"]} />
      <${Filter} route=${route} name="op" label="Test" options=${OPERATORS} paging=${[...PAGING, "key"]} />
      <${Filter} route=${route} name="value" label="Value" paging=${[...PAGING, "key"]} />
    </div>
    <${Problem} error=${error} />
    <div ref=${list}>
      <${Rows} rows=${rows} route=${route} empty=${data && !stoppedEarly && nothing(route)} />
      ${key && rows.map((row) => row.size != null && html`<h4>${row.key}
        ${row.version && `, at version ${row.version}`}</h4><${Code} value=${json(row.value, 2)} />`)}
    </div>
    ${stoppedEarly && html`<p class="notice">Only ${count(data.searched)} keys have been searched. ${!thorough &&
      html`<${Link} to=${{ ...route, thorough: true }}>Search the rest<//>`}</p>`}
    <p class="row">
      ${after && html`<${Link} to=${{ ...route, after: "" }}>First page<//>`}
      ${data?.next && html`<${Link} to=${{ ...route, after: data.next }}>Next page<//>`}
    </p>
  </section>`;
}
