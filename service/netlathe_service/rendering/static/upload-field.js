// A form field that takes a reference, or a file that it uploads.

import { sendFile } from "./api.js";
import { showFieldError } from "./forms.js";

// Returns a function that returns the promise of the pending upload, if there is one.
export function initUploadField(field, maxBytes) {
  const [referenceInput, fileInput] = field.querySelectorAll("input");
  const statusRow = field.querySelector(".uploading");
  const [progressBar, progressLabel, cancelButton] = statusRow.children;
  const showError = (message) => showFieldError(referenceInput.name, message);
  let pendingUpload = null;

  function showUploadName() {
    const option = [...referenceInput.list.options].find(({ value }) => value === referenceInput.value);
    field.querySelector(".upload-name").textContent = option?.getAttribute("label") ?? "";
  }

  function showProgress(fraction) {
    progressBar.value = fraction;
    progressLabel.textContent = fraction < 1 ? `${Math.floor(fraction * 100)}% sent` : "Storing";
  }

  // Resolves to whether the file was stored.
  async function uploadFile(file, signal) {
    showProgress(0);
    showError("");
    try {
      const name = encodeURIComponent(file.name.slice(-200).toWellFormed());
      const { reference } = await sendFile(`/api/v1/uploads?name=${name}`, file, showProgress, signal);
      referenceInput.list.prepend(Object.assign(new Option("", reference), { label: `${file.name}, uploaded` }));
      referenceInput.value = reference;
      for (const type of ["input", "change"]) referenceInput.dispatchEvent(new Event(type, { bubbles: true }));
      return true;
    } catch (error) {
      if (!signal.aborted) showError(error.message);
      return false;
    }
  }

  async function startUpload(file) {
    if (file.size > maxBytes) {
      const sizes = `${file.size.toLocaleString()} bytes and the server's limit is ${maxBytes.toLocaleString()}`;
      return showError(`This file has ${sizes}: use a directory of NETLATHE_DATA_ROOTS, or raise NETLATHE_MAX_UPLOAD_BYTES.`);
    }
    pendingUpload?.controller.abort();
    const controller = new AbortController();
    const upload = { controller, promise: uploadFile(file, controller.signal) };
    pendingUpload = upload;
    statusRow.hidden = false;
    await upload.promise;
    if (pendingUpload === upload) {
      pendingUpload = null;
      statusRow.hidden = true;
    }
  }

  listenForFile(field, fileInput, startUpload, showError);
  cancelButton.addEventListener("click", () => pendingUpload?.controller.abort());
  referenceInput.addEventListener("input", showUploadName);
  showUploadName();
  return () => pendingUpload?.promise;
}

// Calls `onFile` with a file that is selected in `fileInput` or dropped on `dropzone`.
export function listenForFile(dropzone, fileInput, onFile, onError) {
  const handleFile = (file) => (file.size ? onFile(file) : onError("That file is empty: select another."));
  fileInput.addEventListener("change", (event) => {
    event.stopPropagation();
    if (fileInput.files.length) handleFile(fileInput.files[0]);
    fileInput.value = ""; // so that the same file can be selected again
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    dropzone.addEventListener(type, (event) => {
      event.preventDefault();
      dropzone.classList.toggle("drag-over", type === "dragover");
      if (type !== "drop" || !event.dataTransfer.files.length) return;
      if (event.dataTransfer.items[0].webkitGetAsEntry()?.isDirectory) onError("That is a directory: drop a file, such as its zip.");
      else handleFile(event.dataTransfer.files[0]);
    });
  }
}
