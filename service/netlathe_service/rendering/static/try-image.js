// The card on a model's page that runs the model on an uploaded image.

import { sendFile } from "./api.js";
import { showMessage, trackInferenceRequest } from "./inference-request.js";
import { listenForFile } from "./upload-field.js";

const card = document.getElementById("try-image");
const preview = card.querySelector("img");
const output = card.querySelector(".inference-result");

// A worker decodes some formats that a browser cannot display, such as TIFF.
preview.addEventListener("load", () => (preview.hidden = false));

function requestPrediction(file) {
  URL.revokeObjectURL(preview.src);
  Object.assign(preview, { hidden: true, src: URL.createObjectURL(file) });
  trackInferenceRequest(output, sendFile(card.dataset.predict, file));
}

listenForFile(card.querySelector(".dropzone"), card.querySelector("input"), requestPrediction, (message) => showMessage(output, message));
