// The logic that the new-job form and the extension form share. job_form.py validates both.

import { sendRequest } from "./api.js";
import { queryAll } from "./dom.js";

const keyPrefix = crypto.getRandomValues(new Uint32Array(4)).join("");
let lastSubmission = { json: "", count: 0 };

// Resolves to { body, errors }: the API request that the form describes, or its errors by field.
export function validateForm(form, url) {
  const data = new FormData(form);
  return sendRequest("POST", url, Object.fromEntries([...data.keys()].map((name) => [name, data.getAll(name)])));
}

// An empty message clears the error. A field that the form lacks is reported beside the submit button.
export function showFieldError(name, message) {
  const element = document.getElementById(`${name}-error`) ?? document.getElementById("job-error");
  element.textContent = message;
  for (const input of queryAll(`[name="${CSS.escape(name)}"]`, element.closest("form"))) input.ariaInvalid = message ? "true" : null;
  if (message) element.closest("details")?.setAttribute("open", "");
}

export function showApiError(error) {
  if (!error.fields?.length) return showFieldError("job", error.message);
  for (const { field, message } of error.fields) showFieldError(field, message);
}

// Creates a job and opens its page. An unchanged body reuses its idempotency key, so that a retry
// after a lost response creates no duplicate.
export async function submitJob(url, body) {
  const json = JSON.stringify(body);
  if (json !== lastSubmission.json) lastSubmission = { json, count: lastSubmission.count + 1 };
  const job = await sendRequest("POST", url, body, { "Idempotency-Key": `${keyPrefix}-${lastSubmission.count}` });
  location.assign(`/jobs/${job.id}`);
}
