// The Pareto frontier plot: score against cost, with one point per model.

import { buildAxis, escapeHtml, formatPercent, setAlpha } from "./theme.js";

const MAX_LABELS = 12;
const FULL_WIDTH = { xref: "paper", x0: 0, x1: 1, layer: "below" };
const LABEL_SIZE_PX = { x: 34, y: 16 };
const MIN_COST_RATIO = 1.3; // between the ends of the cost axis

const computeRange = (values) => Math.max(...values) - Math.min(...values) || 1;

function getMarkerStyles(colors) {
  return {
    dominated: { color: colors.faint, size: 8, opacity: 0.7 },
    frontier: { color: colors.blue, size: 10 },
    baseline: { color: colors.text, size: 12, symbol: "diamond" },
    recommended: { color: colors.accent, size: 15 },
    nearest: { color: colors.amber, size: 12 },
  };
}

// A step line of the best score at or below each cost.
function buildFrontierLine(points, colors) {
  const steps = [];
  for (const point of points.filter((point) => !point.clampedScore).sort((a, b) => a.x - b.x)) {
    if (!steps.length || point.score > steps.at(-1).score) steps.push(point);
  }
  const line = { shape: "hv", width: 1.25, color: setAlpha(colors.blue, 0.55) };
  return { x: steps.map((point) => point.x), y: steps.map((point) => point.score), mode: "lines", line, hoverinfo: "skip" };
}

function buildMarkerTrace(points, role, style, colors) {
  const symbol = points.map((point) => (point.clampedScore ? "triangle-down" : point.isPretrained ? "square" : (style.symbol ?? "circle")));
  return {
    name: role,
    mode: "markers",
    x: points.map((point) => point.x),
    y: points.map((point) => point.score),
    error_y: {
      array: points.map((point) => point.high - point.score),
      arrayminus: points.map((point) => point.score - point.low),
      color: setAlpha(style.color, role === "dominated" ? 0.25 : 0.4),
      thickness: 1.5,
      width: 0,
    },
    marker: { opacity: 1, ...style, symbol, line: { color: colors.card, width: 1.5 } },
    hovertext: points.map((point) => [`<b>${escapeHtml(point.name)}</b>`, ...point.tooltip.map(escapeHtml)].join("<br>")),
    hoverinfo: "text",
    meta: { urls: points.map((point) => point.url) },
  };
}

// The interval that the cost axis must cover. Plotly's autorange would expand any difference to the
// full width, even a rounding error between a point and its label. A fixed `range` would reset the zoom.
function computeCostExtent(points) {
  const costs = points.map((point) => point.x);
  const [minCost, maxCost] = [Math.min(...costs), Math.max(...costs)];
  const padding = Math.sqrt(Math.max((MIN_COST_RATIO * minCost) / maxCost, 1));
  return { x0: minCost / padding, x1: maxCost * padding };
}

// Annotations with the model names that do not overlap, in order of role.
function buildLabels(points, decadeCount, { colors, width, height }) {
  const pixelsPerDecade = (width * 0.8) / decadeCount;
  const pixelsPerScore = (height * 0.75) / computeRange(points.flatMap((point) => [point.low, point.high]));
  const isOverlapping = (a, b) =>
    Math.abs(Math.log10(a.x / b.x)) * pixelsPerDecade < LABEL_SIZE_PX.x && Math.abs(a.score - b.score) * pixelsPerScore < LABEL_SIZE_PX.y;
  const roles = ["baseline", "recommended", "nearest", "frontier", ...(points.length > MAX_LABELS ? [] : ["dominated"])];
  const maxLabelCount = points.length > MAX_LABELS ? width / 100 : MAX_LABELS;
  const labeled = [];
  for (const point of roles.flatMap((role) => points.filter((point) => point.role === role))) {
    if (labeled.length < 2 || (labeled.length < maxLabelCount && !labeled.some((other) => isOverlapping(point, other)))) labeled.push(point);
  }
  return labeled.map(({ name, role, x, score, clampedScore }) => ({
    text: role === "recommended" ? `<b>${escapeHtml(name)}</b>` : escapeHtml(clampedScore ? `${name}, far below at ${clampedScore}` : name),
    x: Math.log10(x),
    y: score,
    // No point lies above and to the left of a Pareto frontier.
    ...(clampedScore ? { xanchor: "left", xshift: 7 } : { xanchor: "right", xshift: -4, yshift: 12 }),
    showarrow: false,
    font: { color: { recommended: colors.accent, nearest: colors.amber, baseline: colors.text }[role] ?? colors.muted },
  }));
}

// An outlier would compress the score axis, so it is moved to the lower edge. `clampedScore` is its real score, as text.
function clampOutliers(points, minGoalScore) {
  const inliers = points.filter((point) => !point.isOutlier);
  const low = Math.min(minGoalScore, ...inliers.map((point) => point.low));
  const high = Math.max(...inliers.map((point) => point.high));
  const edge = low - 0.12 * (high - low) - 0.002;
  const clampPoint = (point) => ({ ...point, clampedScore: formatPercent(point.score), score: edge, low: edge, high: edge });
  return points.map((point) => (point.isOutlier ? clampPoint(point) : point));
}

// The goal's band of allowed scores below the baseline's, and its limit on this cost.
function buildGoalOverlay({ allowedDrop, allowedDropLabel, costLimits }, baselineScore, cost, colors) {
  const dashedLine = { type: "line", layer: "below", line: { color: colors.accent, dash: "4px,4px", width: 1 } };
  const buildLabel = (text, position) => ({ text: `goal: ${text}`, showarrow: false, font: { color: colors.accent }, ...position });
  const overlay = { shapes: [], annotations: [] };
  if (allowedDrop !== null) {
    const lowerBound = { ...FULL_WIDTH, y0: baselineScore - allowedDrop, y1: baselineScore - allowedDrop };
    const band = { ...lowerBound, y1: baselineScore, type: "rect", fillcolor: setAlpha(colors.accent, 0.07), line: { width: 0 } };
    overlay.shapes.push(band, { ...lowerBound, ...dashedLine });
    overlay.annotations.push(buildLabel(allowedDropLabel, { xref: "paper", x: 1, y: lowerBound.y0, yanchor: "top" }));
  }
  if (cost in costLimits) {
    const [limit, text] = costLimits[cost];
    overlay.shapes.push({ ...dashedLine, x0: limit, x1: limit, yref: "paper", y0: 0, y1: 1 });
    overlay.annotations.push(buildLabel(text, { x: Math.log10(limit), xanchor: "left", yref: "paper", y: 0.05 }));
  }
  return overlay;
}

export function buildFrontierFigure(data, view) {
  const { colors, options, width } = view;
  const { cost, scoreRange, split = "val" } = options;
  const measuredPoints = data.points.map((point) => ({ ...point, ...point[split], x: point.costs[cost] }));
  const baselineScore = measuredPoints[0].score;
  const minGoalScore = baselineScore - (data.allowedDrop ?? 0);
  const points = scoreRange === "near" ? clampOutliers(measuredPoints, minGoalScore) : measuredPoints;
  const goalOverlay = buildGoalOverlay(data, baselineScore, cost, colors);
  const baselineLine = { ...FULL_WIDTH, type: "line", y0: baselineScore, y1: baselineScore, line: { color: colors.faint, width: 1 } };
  // An invisible shape, which autorange includes.
  const extentShape = { ...computeCostExtent(points), type: "line", y0: baselineScore, y1: baselineScore, line: { width: 0 } };
  const decadeCount = Math.log10(extentShape.x1 / extentShape.x0);
  const isLatency = cost === "latency";
  return {
    traces: [
      buildFrontierLine(points, colors),
      ...Object.entries(getMarkerStyles(colors)).map(([role, style]) =>
        buildMarkerTrace(points.filter((point) => point.role === role), role, style, colors),
      ),
    ],
    layout: {
      xaxis: buildAxis(colors, `${isLatency ? `${data.latencyName}, ms` : data.costNames[cost]} (log scale)`, {
        type: "log",
        tickformat: isLatency ? ".3~r" : ".3~s",
        uirevision: cost,
        nticks: decadeCount < 1 ? 5 : Math.floor(Math.min(decadeCount * 3.2, width / 70)), // 1, 2, 5, 10
      }),
      yaxis: buildAxis(colors, `${split === "val" ? "validation" : "test"} ${data.metricName}`, {
        tickformat: ".2~%",
        uirevision: `${split} ${scoreRange === "all"}`,
        autorangeoptions: { include: [baselineScore + 0.002, minGoalScore - 0.002], clipmax: 1.004 },
      }),
      shapes: [extentShape, ...goalOverlay.shapes, baselineLine],
      annotations: [...buildLabels(points, decadeCount, view), ...goalOverlay.annotations],
    },
  };
}
