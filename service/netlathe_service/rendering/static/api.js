// Requests to the server. The session cookie authenticates them.

const UNREACHABLE_MESSAGE = "The server is unreachable. Try again later.";

// An error response, or a network failure, whose status is 0.
export class ApiError extends Error {
  constructor(status, body) {
    const message = body?.error?.message ?? UNREACHABLE_MESSAGE;
    super(message[0].toUpperCase() + message.slice(1));
    this.status = status;
    this.fields = body?.error?.fields ?? [];
  }
}

// Resolves to the response's JSON, or rejects with an ApiError.
export async function sendRequest(method, url, body, headers = {}) {
  const response = await fetch(url, {
    method,
    body: body && JSON.stringify(body),
    headers: body ? { "Content-Type": "application/json", ...headers } : headers,
    signal: AbortSignal.timeout(15_000),
  }).catch(() => null);
  const json = await response?.json().catch(() => null);
  if (!response?.ok || (!json && response.status !== 204)) throw new ApiError(response?.status ?? 0, json);
  return json;
}

// Uses XMLHttpRequest, because fetch reports no upload progress.
export function sendFile(url, file, onProgress = () => {}, signal = null) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", url);
    xhr.responseType = "json";
    xhr.setRequestHeader("Content-Type", "application/octet-stream");
    xhr.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
    xhr.onloadend = () => {
      if (xhr.status >= 200 && xhr.status < 300) resolve(xhr.response);
      else reject(new ApiError(xhr.status, xhr.response));
    };
    signal?.addEventListener("abort", () => xhr.abort());
    xhr.send(file);
  });
}

// Waits for `delayMs`, and then until the tab is visible.
export async function waitUntilVisible(delayMs) {
  await new Promise((resolve) => setTimeout(resolve, delayMs));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
