// A turn beside the one that was forked from it.
import { useRoute } from "../live.js";
import { Exchange } from "../session/exchange.js";
import { MakeCase } from "../session/fork.js";
import { spending } from "../session/turn.js";
import { Problem, SessionLink, html } from "../widgets.js";

function Side({ title, session, number }) {
  const { data, error } = useRoute("/page/side", { session, number });
  const turn = error && !error.outage ? null : data?.turn;
  return html`<section class="side">
    <h2>${title} <${SessionLink} session=${session} turn=${number} /></h2>
    <${Problem} error=${error} />
    ${turn && html`
      <p class="quiet">${spending(turn.usage).join(" · ") || "No usage is recorded."}</p>
      <${Exchange} session=${session} turn=${turn} details=${data.details} />
      ${turn.status === "committed" && html`<${MakeCase} session=${session} number=${number} />`}`}
  </section>`;
}

export const Compare = ({ route: { original, at, fork, number } }) =>
  html`<section class="page">
    <h1>Side by side</h1>
    <div class="sides">
      <${Side} key="original ${original} ${at}" title="Original" session=${original} number=${at} />
      <${Side} key="fork ${fork} ${number}" title="Fork" session=${fork} number=${number} />
    </div>
  </section>`;
