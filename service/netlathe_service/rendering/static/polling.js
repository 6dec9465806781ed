// Updates a page's panels by polling. panels.py is the server side.

import { sendRequest, waitUntilVisible } from "./api.js";
import { morphChildren, parseHtml, preserveFocus, queryAll } from "./dom.js";
import { drawFigures } from "./figures.js";
import { enhanceMarkup } from "./page.js";

const MAX_BACKOFF_MS = 8000;
const connectionError = document.getElementById("connection-error");
let latestLoopId = 0;

function applyUpdate(panel, { tag, html, append }) {
  const content = enhanceMarkup(parseHtml(html));
  panel.dataset.tag = tag;
  if (!append) return morphChildren(panel, content);
  const log = panel.closest(".log");
  const isScrolledToEnd = log && log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  panel.append(content);
  if (isScrolledToEnd) log.scrollTop = log.scrollHeight;
}

function fetchUpdates() {
  const tags = queryAll("[data-panel]").map(({ dataset }) => `${dataset.panel}:${dataset.tag}`);
  return sendRequest("GET", location.href, null, { "X-Panels": tags.join(",") });
}

// Polls after `delayMs`, and then at the server's interval. It stops any earlier loop.
export async function startPolling(delayMs) {
  const loopId = ++latestLoopId;
  do {
    await waitUntilVisible(delayMs);
    if (loopId !== latestLoopId) return;
    const response = await fetchUpdates().catch((error) => error);
    if (loopId !== latestLoopId) return;
    // The session has ended or the job was deleted: reloading shows the corresponding page.
    if (response.status === 401 || response.status === 404) return location.reload();
    const isConnected = !(response instanceof Error);
    connectionError.hidden = isConnected;
    if (isConnected) {
      preserveFocus(() => {
        for (const [name, update] of Object.entries(response.panels)) applyUpdate(document.getElementById(name), update);
      });
      drawFigures();
    }
    delayMs = isConnected ? response.poll_ms : Math.min(delayMs + 1000, MAX_BACKOFF_MS);
  } while (delayMs);
}
