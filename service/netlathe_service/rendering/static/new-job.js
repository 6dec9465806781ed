// The new-job form: it shows the server's validation errors, the inspection and the commands.

import { sendRequest } from "./api.js";
import { queryAll } from "./dom.js";
import { showApiError, showFieldError, submitJob, validateForm } from "./forms.js";
import { recordInspection, updateQuestion } from "./holdout.js";
import { showMessage, trackInferenceRequest } from "./inference-request.js";
import { initUploadField } from "./upload-field.js";

const INSPECTED_FIELDS = [
  ...["model", "dataset", "arch", "image_size", "preprocessing", "mean", "std", "task", "metric"],
  ...["group_by", "ignore_index", "fence", "seed", "operations", "device"],
  ...["holdout_dataset", "assume_no_train_overlap"],
];

const form = document.getElementById("new-job");
const submitButton = form.querySelector(".submit button");
const inspectionElement = document.getElementById("inspection");
const placeholderText = inspectionElement.textContent;
const touchedFields = new Set(); // errors are shown only for these
let latestValidationId = 0;
let inspectedJson = "";
let isValid = false;

// The commands are hidden for a job that would fail.
function updateCommands() {
  document.getElementById("commands").hidden = updateQuestion() || !isValid;
}

// Requests an inspection if one of INSPECTED_FIELDS has changed.
function updateInspection(job, errors) {
  if (INSPECTED_FIELDS.some((name) => name in errors)) {
    inspectedJson = "";
    showMessage(inspectionElement, placeholderText, "hint");
  } else if (job && JSON.stringify(job, INSPECTED_FIELDS) !== inspectedJson) {
    inspectedJson = JSON.stringify(job, INSPECTED_FIELDS);
    const submission = sendRequest("POST", "/api/v1/inspections", job);
    submission.catch(() => (inspectedJson = ""));
    trackInferenceRequest(inspectionElement, submission).then((response) => {
      if (typeof response?.needs_holdout === "boolean") recordInspection(job, response.needs_holdout);
      updateCommands();
    });
  }
}

// Resolves to the job, or to null if the form is invalid.
async function validateJob() {
  const validationId = ++latestValidationId;
  const { errors, body: job, commands } = await validateForm(form, "/new/check");
  if (validationId === latestValidationId) {
    for (const name of ["job", ...touchedFields]) showFieldError(name, errors[name] ?? "");
    if (!submitButton.ariaBusy) updateInspection(job, errors);
    isValid = Boolean(job);
    updateCommands();
    for (const [id, command] of Object.entries(commands ?? {})) document.getElementById(id).textContent = command;
  }
  return job;
}

const maxUploadBytes = Number(form.getAttribute("data-upload-bytes")); // the input `dataset` shadows `form.dataset`
const uploadGetters = queryAll("[data-source]").map((field) => initUploadField(field, maxUploadBytes));

form.addEventListener("change", (event) => {
  touchedFields.add(event.target.name);
  validateJob().catch(showApiError);
});

// Blurring an input can show or clear its error, which would move the button during the click.
submitButton.addEventListener("mousedown", (event) => event.preventDefault());

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (submitButton.ariaBusy) return;
  submitButton.ariaBusy = "true";
  try {
    const uploadResults = await Promise.all(uploadGetters.map((getPendingUpload) => getPendingUpload()));
    queryAll("[name]", form).forEach((input) => touchedFields.add(input.name));
    const job = !uploadResults.includes(false) && (await validateJob());
    if (job && !updateQuestion()) await submitJob("/api/v1/jobs", job);
  } catch (error) {
    showApiError(error);
  }
  submitButton.ariaBusy = null;
  form.querySelector('[aria-invalid="true"], #holdout-question:not([hidden])')?.focus();
});

addEventListener("pageshow", () => validateJob().catch(showApiError));
