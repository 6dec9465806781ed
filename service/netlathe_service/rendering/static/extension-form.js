// The form that extends a job. Polling adds it to the page when the job succeeds.

import { delegateEvent, queryAll } from "./dom.js";
import { showApiError, showFieldError, submitJob, validateForm } from "./forms.js";

delegateEvent("submit", "#extension-form", async (form, event) => {
  event.preventDefault();
  const submitButton = form.querySelector(".submit button");
  if (submitButton.ariaBusy) return;
  submitButton.ariaBusy = "true";
  const path = `/jobs/${form.dataset.jobId}/extend`;
  try {
    const { body, errors } = await validateForm(form, `${path}/check`);
    for (const name of ["job", ...queryAll("[name]", form).map((input) => input.name)]) showFieldError(name, errors[name] ?? "");
    if (body) await submitJob(`/api/v1${path}`, body);
  } catch (error) {
    showApiError(error);
  }
  submitButton.ariaBusy = null;
  form.querySelector('[aria-invalid="true"]')?.focus();
});
