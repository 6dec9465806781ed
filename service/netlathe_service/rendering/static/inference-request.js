// Shows the progress of an inspection or a prediction, and then its result.

import { sendRequest, waitUntilVisible } from "./api.js";
import { morphChildren, parseHtml } from "./dom.js";
import { enhanceMarkup } from "./page.js";

const INITIAL_DELAY_MS = 150;
const MAX_DELAY_MS = 2000;
const latestSubmissions = new WeakMap(); // a container shows only its most recent request

export function showMessage(container, text, className = "notice error") {
  latestSubmissions.delete(container);
  container.replaceChildren(Object.assign(document.createElement("p"), { textContent: text, className }));
}

// `submission` is the promise of the call that creates the inference request. Resolves to the final
// response, or to undefined if the request was rejected or superseded.
export async function trackInferenceRequest(container, submission) {
  showMessage(container, "Sending it to a worker…", "hint");
  latestSubmissions.set(container, submission);
  const isLatest = () => latestSubmissions.get(container) === submission;
  try {
    const { id } = await submission;
    for (let delayMs = INITIAL_DELAY_MS; isLatest(); delayMs = Math.min(delayMs * 1.5, MAX_DELAY_MS)) {
      await waitUntilVisible(delayMs);
      const response = await sendRequest("GET", `/errands/${id}`).catch((error) => {
        if (error.status >= 400 && error.status < 500) throw error; // any other error is retried
      });
      if (response && isLatest()) morphChildren(container, enhanceMarkup(parseHtml(response.html)));
      if (response?.ended) return isLatest() ? response : undefined;
    }
  } catch (error) {
    if (isLatest()) showMessage(container, error.message);
  }
}
