// Figures over time: stacked bars for what adds up, and lines for what does not.
import { useState } from "preact/hooks";
import { clock, sum } from "../format.js";
import { html } from "../widgets.js";

const HEIGHT = 100;

export const colourOf = (group, at) => (group.name === null ? "rest" : `k${at}`);

// A round number that is no less than the highest value.
function ceiling(highest, isWhole) {
  const unit = 10 ** Math.floor(Math.log10(highest || 1));
  const round = [1, 2, 4, 6, 8, 10].map((times) => times * unit).find((each) => each >= highest);
  return isWhole ? Math.max(round, 2) : round;
}

function bars(series, colours, y) {
  return series[0]?.map((_, step) => {
    let below = 0;
    return series.map((values, at) => {
      const [bottom, top] = [y(below), y((below += values[step] ?? 0))];
      return (
        values[step] > 0 &&
        html`<rect class=${colours[at]} x=${step + 0.1} width="0.8" y=${top} height=${bottom - top} />`
      );
    });
  });
}

function lines(series, colours, y) {
  return series.map((values, at) => {
    const moves = values.map((value, step) =>
      value == null ? "" : `${values[step - 1] == null ? "M" : "L"}${step + 0.5},${y(value)}h0`,
    );
    const dots = values.map((value, step) => (value == null ? "" : `M${step + 0.5},${y(value)}h0`));
    return html`<path class=${colours[at]} d=${moves.join("")} />
      <path class="dots ${colours[at]}" d=${dots.join("")} />`;
  });
}

export function Chart({ title, chart: { start, step, groups, all }, figure, format, summary, adds = true, isWhole }) {
  const [pointed, setPointed] = useState(null);
  const series = groups.map((group) => group.steps.map((each) => (each?.[figure] == null ? null : +each[figure])));
  const steps = all.steps.length;
  const heights = all.steps
    .map((_, at) => series.map((values) => values[at] ?? 0))
    .map(adds ? sum : (values) => Math.max(0, ...values));
  const top = ceiling(Math.max(...heights), isWhole);
  const y = (value) => HEIGHT * (1 - value / top);
  const point = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    setPointed(Math.min(Math.max(Math.floor(((clientX - left) / width) * steps), 0), steps - 1));
  };
  const figures = pointed === null ? all.total : all.steps[pointed];
  const shown = figures?.[figure] ?? (adds ? 0 : null);
  const caption = shown === null ? "none" : summary && figures ? summary(figures) : format(shown);
  return html`<figure>
    <figcaption>
      <b>${title}</b>
      <span>${pointed !== null && html`<small>${clock(start + pointed * step)}</small> `}
        ${caption}</span>
    </figcaption>
    <div class="plot">
      <div class="scale"><small>${format(top)}</small><small>${format(top / 2)}</small><small>0</small></div>
      <svg role="img" aria-label="${title} over time" viewBox="0 0 ${steps} ${HEIGHT}" preserveAspectRatio="none"
        onPointerMove=${point} onPointerLeave=${() => setPointed(null)}>
        <path class="grid" d="M0,0H${steps}M0,${HEIGHT / 2}H${steps}M0,${HEIGHT}H${steps}" />
        ${pointed !== null && html`<rect class="pointed" x=${pointed} width="1" height=${HEIGHT} />`}
        ${(adds ? bars : lines)(series, groups.map(colourOf), y)}
      </svg>
      <div class="times">
        ${[0, 0.5, 1].map((share) => html`<small>${clock(start + share * steps * step)}</small>`)}</div>
    </div>
  </figure>`;
}
