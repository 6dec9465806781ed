// The entry point of a served page: polling, and the buttons that call the API.

import { sendRequest } from "./api.js";
import { delegateEvent } from "./dom.js";
import "./extension-form.js";
import { initPage } from "./page.js";
import { startPolling } from "./polling.js";

const errorToast = document.getElementById("request-error");
let hideTimer = null;

delegateEvent("click", "[data-post], [data-delete]", async (button) => {
  const { post: postUrl, delete: deleteUrl, body, redirect, confirm: confirmation } = button.dataset;
  if (button.ariaBusy || (confirmation && !confirm(confirmation))) return;
  button.ariaBusy = "true"; // not `disabled`, which would remove the focus
  errorToast.hidden = true;
  try {
    const response = await sendRequest(postUrl ? "POST" : "DELETE", postUrl ?? deleteUrl, body && JSON.parse(body));
    if (redirect) return location.assign(redirect.replace(":id", response?.id));
  } catch (error) {
    Object.assign(errorToast, { textContent: error.message, hidden: false });
    clearTimeout(hideTimer);
    hideTimer = setTimeout(() => (errorToast.hidden = true), 10_000);
  }
  button.ariaBusy = null;
  startPolling(0);
});

// Plotly's script is deferred, so it has run before this event.
document.addEventListener("DOMContentLoaded", () => {
  initPage();
  const pollMs = Number(document.querySelector("main").dataset.pollMs);
  if (pollMs) startPolling(pollMs);
});
