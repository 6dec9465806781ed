// The new-job form's question whether the model was trained on the dataset.

const form = document.getElementById("new-job");
const question = document.getElementById("holdout-question");

const getInputsKey = (job) => JSON.stringify([job.model, job.dataset]);
const readInputs = () => ({ model: form.elements.model.value.trim(), dataset: form.elements.dataset.value.trim() });
const hasHoldoutOption = () => form.elements.holdout_dataset.value.trim() || form.elements.assume_no_train_overlap.checked;

// The model and dataset known to need a holdout. The server shows the question if an earlier job failed for it.
let keyNeedingHoldout = question.hidden ? null : getInputsKey(readInputs());

export function recordInspection(job, needsHoldout) {
  // With either option set, needs_holdout is always false and says nothing about the inputs.
  if (job.holdout_dataset || job.assume_no_train_overlap) return;
  keyNeedingHoldout = needsHoldout ? getInputsKey(job) : null;
}

// Returns true if the question is open, in which case the job would fail.
export function updateQuestion() {
  question.hidden = Boolean(hasHoldoutOption()) || keyNeedingHoldout !== getInputsKey(readInputs());
  return !question.hidden;
}
