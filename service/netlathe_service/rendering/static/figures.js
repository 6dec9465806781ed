// Draws each [data-figure] from the JSON inside it, which plots.py builds.

import { buildCurvesFigure, buildSeparationFigure } from "./charts.js";
import { queryAll, delegateEvent } from "./dom.js";
import { buildFrontierFigure } from "./frontier.js";
import { buildConfusionFigure, buildCorrelationFigure } from "./heat-maps.js";
import { buildBaseLayout, readColors } from "./theme.js";

const FIGURE_BUILDERS = {
  confusion: buildConfusionFigure,
  correlation: buildCorrelationFigure,
  curves: buildCurvesFigure,
  frontier: buildFrontierFigure,
  separation: buildSeparationFigure,
};
const PLOTLY_CONFIG = { displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]], showTips: false };

const cacheKeys = new WeakMap();
const resizeObserver = new ResizeObserver(() => requestAnimationFrame(drawFigures));

function attachListeners(plot) {
  const getPointUrl = (event) => event.points[0].data.meta?.urls[event.points[0].pointIndex];
  plot.on("plotly_click", (event) => getPointUrl(event) && location.assign(getPointUrl(event)));
  plot.on("plotly_hover", (event) => plot.classList.toggle("clickable", Boolean(getPointUrl(event))));
  plot.on("plotly_unhover", () => plot.classList.remove("clickable"));
  resizeObserver.observe(plot);
}

export function drawFigures() {
  const colors = readColors();
  for (const card of queryAll("[data-figure]")) {
    const plot = card.querySelector(".plot");
    const jsonTexts = queryAll("script", card).map((script) => script.textContent);
    const options = Object.fromEntries(queryAll("input:checked", card).map((input) => [input.name, input.value]));
    const size = { width: plot.clientWidth, height: plot.clientHeight };
    const cacheKey = [jsonTexts, JSON.stringify([options, size, colors])].join();
    if (cacheKeys.get(plot) === cacheKey) continue;

    const parts = jsonTexts.map((text) => JSON.parse(text));
    const data = parts.length === 1 ? parts[0] : parts.flat();
    const { traces, layout } = FIGURE_BUILDERS[card.dataset.figure](data, { colors, options, card, ...size });
    Plotly.react(plot, traces, { ...buildBaseLayout(colors), ...size, ...layout }, PLOTLY_CONFIG);
    if (!cacheKeys.has(plot)) attachListeners(plot);
    cacheKeys.set(plot, cacheKey);
  }
}

export function discardFigures() {
  resizeObserver.disconnect();
  queryAll(".plot").forEach((plot) => Plotly.purge(plot));
}

delegateEvent("change", "[data-figure] input", drawFigures);
addEventListener("pageshow", drawFigures); // back navigation restores the inputs without a change event
