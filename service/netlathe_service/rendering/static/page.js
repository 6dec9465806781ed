// The behavior that the served pages and report.html share.

import { queryAll, delegateEvent, showLocalTimes } from "./dom.js";
import { drawFigures } from "./figures.js";
import { applySorting } from "./tables.js";

// Applies local times and the current sort order to markup from the server.
export function enhanceMarkup(root) {
  showLocalTimes(root);
  applySorting(root);
  return root;
}

export function initPage() {
  enhanceMarkup(document);
  for (const log of queryAll(".log")) log.scrollTop = log.scrollHeight;
  drawFigures();
}

const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
darkSchemeQuery.addEventListener("change", drawFigures);

delegateEvent("click", "[data-theme-switch]", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : darkSchemeQuery.matches;
  dataset.theme = isDark ? "light" : "dark";
  // A cookie lets the server render the next page in this theme, without a flash.
  document.cookie = `netlathe-theme=${dataset.theme}; path=/; max-age=31536000; samesite=lax`;
  drawFigures();
});

delegateEvent("click", "[data-skip]", () => document.querySelector("main").focus());

delegateEvent("click", "[data-copy]", async (button) => {
  const code = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // the clipboard API is unavailable over plain HTTP
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
});
