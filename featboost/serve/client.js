// The calls to the server. A failure is the input's (InputError) or the server's (ServerError).

import { hashBytes } from "./files.js";
import { getToken } from "./session.js";

// An upper bound on a multipart form's bytes per file, beside the file's content and name.
const PART_OVERHEAD_BYTES = 200;
const FORM_OVERHEAD_BYTES = 2000;
// Sending the same input again would give the same status.
const INPUT_STATUSES = [413, 422];

export class InputError extends Error {}

export class ServerError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

async function requestJson(path, options) {
  const token = getToken();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new ServerError("The server did not answer. Check that it is running.");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body?.model_id) return body;
  const message = body?.error ?? (response.ok
    ? "The server's response was incomplete."
    : `The server answered with status ${response.status}.`);
  if (INPUT_STATUSES.includes(response.status)) throw new InputError(message);
  throw new ServerError(message, response.status);
}

export const fetchModel = (signal) => requestJson("api/model", { signal });

// Returns the cause if `uploads` exceed the limits of one request.
export function findLimitError(uploads, model) {
  const byteCount = uploads.reduce(
    (total, { name, file }) => total + (file?.size ?? 0) + 3 * name.length + PART_OVERHEAD_BYTES,
    FORM_OVERHEAD_BYTES,
  );
  if (byteCount > model.max_upload_bytes) {
    return `The upload is larger than the limit of ${model.max_upload_bytes / 1e6} MB. `
      + "Use featboost predict, or start the server with a higher --max-upload.";
  }
  if (uploads.length > model.max_files) {
    return `The upload has more than ${model.max_files} files. Use featboost predict.`;
  }
  return null;
}

// Reading first tells a deleted file from a network failure: `fetch` reports both alike.
async function readBytes({ name, file }) {
  try {
    return new Uint8Array(await file.arrayBuffer());
  } catch {
    throw new InputError(`The browser cannot read ${name}. It may have been moved or changed.`);
  }
}

// Returns the response to one job, and a hash of the job's content.
export async function fetchPrediction(job, model, signal) {
  const limitError = findLimitError(job.uploads, model);
  if (limitError) throw new InputError(limitError);
  const body = new FormData();
  const hashes = [];
  for (const upload of job.uploads) {
    const bytes = await readBytes(upload);
    hashes.push(hashBytes(bytes));
    body.append("files", new Blob([bytes]), "upload");
  }
  body.append("names", JSON.stringify(job.uploads.map(({ name }) => name)));
  for (const [name, value] of job.fields) body.append(name, value);
  const path = `api/predict?pictures=true&explain=${job.explain}`;
  const response = await requestJson(path, { method: "POST", body, signal });
  return { response, hash: hashBytes(new TextEncoder().encode(hashes.sort().join())) };
}
