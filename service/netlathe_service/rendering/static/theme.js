// The stylesheet's colors and font, in the form that Plotly needs.

const COLOR_NAMES = ["card", "surface", "divider", "border", "text", "muted", "faint", "accent", "blue", "amber", "red", "violet"];

export function readColors() {
  const probe = document.body.appendChild(document.createElement("i"));
  const colors = COLOR_NAMES.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return Object.fromEntries(colors);
}

export const parseRgb = (color) => color.match(/[\d.]+/g).slice(0, 3).map(Number);
export const setAlpha = (color, alpha) => `rgba(${parseRgb(color)},${alpha})`;

// Plotly interprets HTML tags in every text, including links.
export const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const formatPercent = (fraction) => `${(fraction * 100).toFixed(1)}%`;

export function buildAxis(colors, title, overrides = {}) {
  const text = { text: title, standoff: 10, font: { size: 12 } };
  // By default Plotly hides tick labels that overflow and, if all do, positions the title at -Infinity.
  const tickOptions = { ticklabelstandoff: 4, ticklabeloverflow: "allow", automargin: true };
  return { title: text, ...tickOptions, zeroline: false, gridcolor: setAlpha(colors.divider, 0.7), ...overrides };
}

// Ticks are indices with text, because a category axis would parse names like "1" and "01" as numbers.
export function buildCategoryAxis(colors, title, names, maxTickCount, overrides = {}) {
  const maxLength = innerWidth < 640 ? 11 : 16;
  const stride = Math.ceil(names.length / maxTickCount);
  const tickvals = [...names.keys()].filter((index) => index % stride === 0);
  // The middle is elided, because layer and class names often differ only at their ends.
  const elideMiddle = ([...characters]) => characters.toSpliced(maxLength - 5, characters.length - maxLength + 1, "…").join("");
  const ticktext = tickvals.map((index) => escapeHtml([...names[index]].length > maxLength ? elideMiddle(names[index]) : names[index]));
  return buildAxis(colors, title, { tickvals, ticktext, ticks: "", showgrid: false, tickfont: { size: 11 }, ...overrides });
}

export function buildBaseLayout(colors) {
  const family = getComputedStyle(document.body).fontFamily;
  return {
    font: { family, size: 12, color: colors.muted },
    paper_bgcolor: colors.card,
    plot_bgcolor: colors.card,
    margin: { l: 8, r: 8, t: 36, b: 8 }, // the mode bar would otherwise cover points
    hovermode: "closest",
    hoverlabel: { bgcolor: colors.card, bordercolor: colors.border, align: "left", font: { family, color: colors.text } },
    modebar: { bgcolor: setAlpha(colors.card, 0.8), color: colors.faint, activecolor: colors.text },
    showlegend: false,
    uirevision: "kept", // preserves the user's zoom when the data changes
    // On a touch screen, a drag scrolls the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
}
