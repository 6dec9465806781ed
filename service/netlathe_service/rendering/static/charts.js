// The plots of training loss, and of class separation by layer.

import { buildAxis, buildCategoryAxis, formatPercent, escapeHtml } from "./theme.js";

const MAX_COLORED_CURVES = 8;

// `points` are [model, epoch, loss]. With many models, only the newest have a color and a legend entry.
export function buildCurvesFigure(points, { colors }) {
  if (!points.length) {
    const annotations = [{ text: "Nothing has been trained yet", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }];
    return { traces: [], layout: { annotations, xaxis: { visible: false }, yaxis: { visible: false } } };
  }
  const byModel = new Map();
  for (const [model, epoch, loss] of points) {
    const curve = byModel.get(model) ?? byModel.set(model, []).get(model);
    while (curve.at(-1)?.epoch >= epoch) curve.pop(); // training resumed from a checkpoint
    curve.push({ epoch, loss });
  }
  const palette = [colors.accent, colors.blue, colors.amber, colors.violet, colors.red];
  const traces = [...byModel].map(([model, curve], index) => {
    const isHighlighted = model === "baseline" || index >= byModel.size - MAX_COLORED_CURVES;
    const color = model === "baseline" ? colors.text : isHighlighted ? palette[index % palette.length] : colors.divider;
    const dash = isHighlighted && Math.floor(index / palette.length) % 2 && model !== "baseline" ? "dot" : "solid";
    return {
      name: escapeHtml(model),
      uid: model,
      mode: curve.length > 1 ? "lines" : "markers",
      x: curve.map((point) => point.epoch),
      y: curve.map((point) => point.loss),
      line: { color, dash, width: 1.5 },
      zorder: isHighlighted ? 1 : 0,
      showlegend: isHighlighted,
      hovertext: curve.map(({ epoch, loss }) => `<b>${escapeHtml(model)}</b><br>loss ${loss} at epoch ${epoch}`),
      hoverinfo: "text",
    };
  });
  const legend = { orientation: "h", y: 1, yanchor: "bottom", itemwidth: 30, font: { size: 11 } };
  return {
    traces,
    layout: { showlegend: true, legend, xaxis: buildAxis(colors, "epoch"), yaxis: buildAxis(colors, "loss", { rangemode: "tozero" }) },
  };
}

export function buildSeparationFigure(layers, { colors, width }) {
  const buildBarTrace = (key, sign, color, direction) => ({
    type: "bar",
    y: layers.map((layer) => sign * layer[key]),
    marker: { color, opacity: 0.85 },
    hovertext: layers.map((layer) => `<b>${escapeHtml(layer.layer)}</b><br>${formatPercent(layer[key])} of pairs moved ${direction}`),
    hoverinfo: "text",
  });
  const tickvals = [-1, -0.5, 0, 0.5, 1];
  const ticktext = tickvals.map((value) => `${Math.abs(value) * 100}%`);
  return {
    traces: [buildBarTrace("p", 1, colors.accent, "apart"), buildBarTrace("q", -1, colors.amber, "together")],
    layout: {
      barmode: "relative",
      bargap: Math.max(0.3, 1 - (48 * layers.length) / width),
      xaxis: buildCategoryAxis(colors, "", layers.map((layer) => layer.layer), width / 24),
      yaxis: buildAxis(colors, "class pairs", { tickvals, ticktext, range: [-1.02, 1.02], zeroline: true, zerolinecolor: colors.border }),
    },
  };
}
