// The class-by-class heat maps: the confusion matrix, and the correlation after each layer.

import { queryAll } from "./dom.js";
import { parseRgb, buildCategoryAxis, formatPercent, escapeHtml } from "./theme.js";

const MAX_ANNOTATED_CLASSES = 14;

// `z` ranges from -1, in `lowColor`, through the background color at 0, to 1, in `highColor`.
function buildHeatMap(labels, z, describeCell, [lowColor, highColor], [xTitle, yTitle], { colors, width, height }) {
  const maxTickCount = Math.min(width, height) / 19;
  const trace = {
    type: "heatmap",
    z,
    zmin: -1,
    zmax: 1,
    colorscale: [[0, lowColor], [0.5, colors.surface], [1, highColor]],
    showscale: false,
    xgap: labels.length > 40 ? 0 : 1,
    ygap: labels.length > 40 ? 0 : 1,
    hovertext: z.map((cells, row) => cells.map((_, column) => describeCell(row, column))),
    hoverinfo: "text",
  };
  const layout = {
    xaxis: buildCategoryAxis(colors, xTitle, labels, maxTickCount, { constrain: "domain", autotickangles: [0, -90] }),
    yaxis: buildCategoryAxis(colors, yTitle, labels, maxTickCount, { constrain: "domain", scaleanchor: "x", autorange: "reversed" }),
  };
  return { traces: [trace], layout };
}

export function buildConfusionFigure({ labels, totals, cells }, view) {
  const counts = labels.map(() => labels.map(() => 0));
  for (const [label, predicted, count] of cells) counts[label][predicted] = count;
  const getFraction = (row, column) => counts[row][column] / (totals[row] || 1);
  const maxErrorFraction = Math.max(0.1, ...cells.filter(([row, column]) => row !== column).map(([row, column]) => getFraction(row, column)));
  // Errors have a separate scale, because the diagonal's scale would make them invisible.
  const z = counts.map((_, row) =>
    labels.map((_, column) => (row === column ? -getFraction(row, column) : 0.8 * Math.sqrt(getFraction(row, column) / maxErrorFraction))),
  );
  const describeCell = (row, column) =>
    `<b>${escapeHtml(labels[row])}</b> predicted as <b>${escapeHtml(labels[column])}</b><br>` +
    `${counts[row][column]} of ${totals[row]} images, ${formatPercent(getFraction(row, column))}`;
  const figure = buildHeatMap(labels, z, describeCell, [view.colors.faint, view.colors.red], ["predicted", "true"], view);
  if (labels.length <= MAX_ANNOTATED_CLASSES) {
    const text = counts.map((row) => row.map((count) => String(count || "")));
    Object.assign(figure.traces[0], { text, texttemplate: "%{text}", textfont: { size: view.width < 420 ? 8 : 11 } });
  }
  return figure;
}

function drawThumbnail(canvas, matrix, [lowColor, highColor], background) {
  canvas.width = canvas.height = matrix.length;
  const [backgroundRgb, negativeRgb, positiveRgb] = [background, lowColor, highColor].map(parseRgb);
  const pixels = matrix.flat().flatMap((value) => {
    const targetRgb = value < 0 ? negativeRgb : positiveRgb;
    return [...backgroundRgb.map((start, channel) => start + (targetRgb[channel] - start) * Math.abs(value)), 255];
  });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), matrix.length), 0, 0);
}

export function buildCorrelationFigure({ labels, layers }, view) {
  const { colors, card, options } = view;
  const endColors = [colors.amber, colors.blue];
  queryAll("canvas", card).forEach((canvas, index) => drawThumbnail(canvas, layers[index].correlation, endColors, colors.surface));
  const { layer, correlation: z } = layers[options.layer];
  const describeCell = (row, column) => `<b>${escapeHtml(labels[row])}</b> and <b>${escapeHtml(labels[column])}</b><br>correlation ${z[row][column]}`;
  const figure = buildHeatMap(labels, z, describeCell, endColors, [`after ${escapeHtml(layer)}`, ""], view);
  Object.assign(figure.traces[0], { showscale: true, colorbar: { thickness: 8, len: 0.6, outlinewidth: 0, tickvals: [-1, 0, 1] } });
  return figure;
}
