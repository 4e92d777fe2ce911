// Who has done what in the console, newest first.
import { useRoute } from "../live.js";
import { Link, Problem, SessionLink, State, Table, Time, html } from "../widgets.js";

const cells = ({ time, by, role, action, scope, session, target, outcome }) => [
  html`<${Time} at=${time} />`,
  html`${by} <small>${role}</small>`,
  action,
  scope,
  session && html`<${SessionLink} session=${session} />`,
  target && html`<code>${target}</code>`,
  html`<${State} is=${outcome} />`,
];

export function Actions({ route }) {
  const { data, error } = useRoute("/api/actions", { before: route.before });
  return html`<section class="page">
    <h1>Actions</h1>
    <${Problem} error=${error} />
    <${Table} columns=${["When", "Who", "Action", "Scope", "Session", "Target", "Outcome"]} rows=${data?.actions ?? []}
      keyOf=${(each) => each.id} cells=${cells} empty=${data && "No action has been taken in the console."} />
    <p class="row">
      ${route.before && html`<${Link} to=${{ page: "actions" }}>Newest<//>`}
      ${data?.next && html`<${Link} to=${{ page: "actions", before: data.next }}>Older<//>`}
    </p>
  </section>`;
}
