// The page's state and controls.

import { createCard, describeModel, hasClasses, hasLabels, isPatientModel, isVolumeModel } from "./cards.js";
import { fetchModel, fetchPrediction, ServerError } from "./client.js";
import { createElement, formatCount, getElement, reconcileChildren, setText } from "./dom.js";
import { getFileStamp, groupUploads, hashBytes, listDroppedFiles, listSelectedFiles } from "./files.js";
import { configureForm, getInputSignature, hasStagedFiles, initializeForm, needsForm, stageFiles } from "./form.js";
import { JobQueue } from "./queue.js";
import { applyView, ResultTable } from "./results.js";
import * as session from "./session.js";

const POLL_MS = 3000;
const POLL_TIMEOUT_MS = 8000;
const VIEW_CONTROLS = ["filter", "confidence", "sort"];
const DEFAULT_VIEW = { modelId: null, className: null, filter: "all", confidence: 80, sort: "added" };

const stored = session.loadState() ?? {};
const models = stored.models ?? {};
const view = { ...DEFAULT_VIEW, ...stored.view };
const cards = new WeakMap();
const imagesByResult = new WeakMap();
const queue = new JobQueue({ send: sendJob, onResult: recordResult, onRejection: recordRejection, onChange: render });
let table = new ResultTable();
let nextId = stored.nextId ?? 0;
// The number of jobs that were still queued when the page was unloaded.
let unsentCount = stored.unsentCount ?? 0;
// What the last Clear removed, held in memory only.
let cleared = null;
let servedModel = null;
let connectionError = null;
let latestModelId = null;
let batchToReveal = null;
let renderTimer = null;

async function refreshModel(signal) {
  const model = await fetchModel(signal);
  const hasChanged = model.model_id !== servedModel?.model_id;
  servedModel = model;
  if (hasChanged) configureForm(model);
  return hasChanged;
}

// Polling keeps the heading true after a restart with another model.
async function checkServer() {
  try {
    const hasChanged = await refreshModel(AbortSignal.timeout(POLL_TIMEOUT_MS));
    if (!hasChanged && !connectionError) return;
    if (connectionError && queue.pause?.status !== undefined) queue.retry();
    connectionError = null;
  } catch (error) {
    connectionError = error;
  }
  render();
}

async function pollServer() {
  if (!document.hidden || !servedModel) await checkServer();
  setTimeout(pollServer, POLL_MS);
}

async function sendJob(job, signal) {
  if (queue.pause) await refreshModel(signal);
  if (job.signature !== getInputSignature(servedModel)) {
    throw new ServerError("The server now has a model that takes other inputs. Serve the earlier model again.");
  }
  const { response, hash } = await fetchPrediction(job, servedModel, signal);
  if (response.model_id !== servedModel.model_id) await refreshModel(signal);
  if (response.model_id !== servedModel.model_id || job.signature !== getInputSignature(servedModel)) {
    throw new ServerError("The server's model changed.");
  }
  return { response, hash, model: servedModel };
}

function addFiles(uploads) {
  getElement("empty-drop").hidden = uploads.length > 0;
  if (!uploads.length) return;
  if (needsForm(servedModel)) stageFiles(uploads);
  else addRequests(groupUploads(uploads, isVolumeModel(servedModel)).map((request) => ({ ...request, fields: [] })));
}

// An image is a request of its own, so that a bad file does not fail the others.
function addRequests(requests) {
  const batch = nextId;
  const settings = { batch, explain: getElement("explain").checked, signature: getInputSignature(servedModel) };
  const jobs = requests
    .map((request) => ({ ...request, ...settings, id: nextId++, stamp: getRequestStamp(request) }))
    .filter((job) => !table.hasPrediction(job, servedModel.model_id));
  const repeatCount = requests.length - jobs.length;
  setText("repeated", `${formatCount(repeatCount)} of the added files already had a result.`);
  getElement("repeated").hidden = !repeatCount;
  unsentCount = 0;
  batchToReveal = batch;
  queue.add(jobs);
  render();
}

function getRequestStamp({ uploads, fields }) {
  const stamps = uploads.map(getFileStamp).sort().join();
  return JSON.stringify([uploads.length > 1 ? hashBytes(new TextEncoder().encode(stamps)) : stamps, fields]);
}

function recordResult(job, { response, hash, model }) {
  const { id, batch, stamp, explain, summary } = job;
  const { model_id: modelId, notes } = response;
  models[modelId] = model;
  if (modelId !== latestModelId) Object.assign(view, { modelId, className: null });
  latestModelId = modelId;
  connectionError = null;
  // A line break inside quotes does not end a row.
  const csvRows = response.csv.slice(model.csv_header.length).match(/(?:"[^"]*"|[^"\n])*\n/g);
  // An upload of volumes can have several predictions.
  response.predictions.forEach(({ picture, heat_map: heatMap, instances = [], ...prediction }, index) => {
    const images = [
      { src: picture, alt: "The image" },
      { src: heatMap, alt: "Its heat map" },
      ...instances.map(({ name, score, picture: src }) => ({ src, alt: name, caption: formatInstance(name, score) })),
    ].filter(({ src }) => src);
    const identity = { id: index ? nextId++ : id, hash: `${hash}:${index}`, jobName: job.name, model: modelId };
    insertResult({ ...prediction, ...identity, batch, stamp, explain, summary, notes, csvRow: csvRows[index] }, images);
  });
  scheduleRender();
}

const formatInstance = (name, score) => `${score > 0 ? "+" : ""}${score.toFixed(2)} ${name.split("/").at(-1)}`;

function recordRejection({ id, batch, name }, error) {
  insertResult({ id, batch, name, jobName: name, error }, null);
  scheduleRender();
}

function insertResult(result, images, isStored = false) {
  const replaced = table.insert(result);
  if (replaced) session.removeThumbnails(replaced.id);
  cards.set(result, createCard(result, models[result.model], images));
  imagesByResult.set(result, images);
  if (images && !isStored) session.saveThumbnails(result.id, images, () => table.has(result));
}

function clearResults() {
  cleared = { results: [...(cleared?.results ?? []), ...table.rows], jobs: [...(cleared?.jobs ?? []), ...queue.clear()] };
  table = new ResultTable();
  unsentCount = 0;
  getElement("repeated").hidden = true;
  Object.assign(view, DEFAULT_VIEW);
  latestModelId = null;
  session.clearResults();
  render();
  getElement("undo").focus();
}

function undoClear() {
  const results = [...cleared.results, ...table.rows];
  table = new ResultTable();
  for (const result of results) insertResult(result, imagesByResult.get(result));
  view.modelId = results.findLast((result) => result.model)?.model ?? null;
  queue.add(cleared.jobs);
  cleared = null;
  render();
}

// Rendering takes time in proportion to the results, so it is throttled while the queue runs.
function scheduleRender() {
  if (queue.size && getElement("connection").hidden) renderTimer ??= setTimeout(render, 200 + nextId / 5);
  else render();
}

function render() {
  clearTimeout(renderTimer);
  renderTimer = null;
  const model = models[view.modelId] ?? servedModel;
  const results = table.selectByModel(view.modelId);
  renderHeading();
  renderConnection();
  if (model) renderControls(model);
  const visibleResults = applyView(results, view);
  renderSummary(results, visibleResults, model);
  renderModelMenu();
  renderCounts(results, model?.classes ?? []);
  reconcileChildren(getElement("results"), visibleResults.map((result) => cards.get(result)));
  revealBatch(visibleResults);
  saveState();
}

function renderHeading() {
  setText("model-description", servedModel ? describeModel(servedModel) : "");
  getElement("synthetic").hidden = !(servedModel?.synthetic || models[view.modelId]?.synthetic);
  getElement("files").disabled = !servedModel;
  getElement("directory").disabled = !servedModel;
  if (servedModel) {
    const scope = isPatientModel(servedModel) ? "per patient" : "each";
    setText("limit", `, up to ${servedModel.max_upload_bytes / 1e6} MB ${scope}`);
  }
}

function renderConnection() {
  const failure = queue.size ? queue.pause : connectionError;
  getElement("connection").hidden = !failure;
  if (!failure) return;
  const waiting = ` Paused with ${formatCount(queue.size)} waiting; this resumes by itself.`;
  setText("connection-message", failure.message + (queue.size ? waiting : ""));
  getElement("token-form").hidden = failure.status !== 401;
  getElement("skip").hidden = !queue.size;
  if (queue.size) setText("skip-name", queue.currentJob.name);
}

// Controls and options that do not apply to the model's target are hidden, and lose their effect.
function renderControls(model) {
  const kind = hasLabels(model) ? "labels" : hasClasses(model) ? "class" : "value";
  for (const element of document.querySelectorAll("[data-target]")) {
    element.hidden = element.dataset.target !== kind;
    element.disabled = element.hidden;
  }
  for (const id of VIEW_CONTROLS) {
    const control = getElement(id);
    if (control.value !== String(view[id])) control.value = view[id];
    if (control.selectedOptions?.[0]?.hidden) {
      view[id] = DEFAULT_VIEW[id];
      control.value = view[id];
    }
  }
}

function renderSummary(results, visibleResults, model) {
  const rejectedCount = results.filter((result) => result.error).length;
  const predictedCount = results.length - rejectedCount;
  const rowCount = visibleResults.filter((result) => !result.error).length;
  const verb = model && !hasClasses(model) ? "predicted" : "classified";
  const progress = `${formatCount(predictedCount)} of ${formatCount(results.length + queue.size)} ${verb}`;
  getElement("summary").hidden = !(table.rows.length + queue.size + unsentCount);
  document.body.classList.toggle("has-results", !getElement("summary").hidden);
  setText("status", rejectedCount ? `${progress}, ${formatCount(rejectedCount)} rejected` : progress);
  setText("visible-count", `Showing ${formatCount(visibleResults.length)} of ${formatCount(results.length)}.`);
  const isPartial = rowCount < predictedCount || queue.size > 0;
  setText("download", isPartial ? `Download CSV of these ${formatCount(rowCount)}` : "Download CSV");
  getElement("download").disabled = !rowCount;
  setText("unsent", `The page was closed with ${formatCount(unsentCount)} waiting. `
    + "Add the files again: those with a result are not repeated.");
  getElement("unsent").hidden = !unsentCount;
  getElement("cleared").hidden = !cleared;
  if (cleared) {
    const waiting = cleared.jobs.length ? `, and ${formatCount(cleared.jobs.length)} waiting` : "";
    setText("cleared-count", `Results cleared: ${formatCount(cleared.results.length)}${waiting}.`);
  }
}

function listModelIds() {
  return [...new Set(table.rows.map((result) => result.model).filter(Boolean))];
}

function renderModelMenu() {
  const modelIds = listModelIds();
  const servedId = servedModel?.model_id ?? modelIds[0];
  getElement("models").hidden = modelIds.every((modelId) => modelId === servedId);
  const options = modelIds.map((modelId, index) => {
    const label = `model ${index + 1}: ${models[modelId].head}, served ${modelId === servedId ? "now" : "earlier"}`;
    return new Option(label, modelId, false, modelId === view.modelId);
  });
  getElement("model").replaceChildren(...options);
  setText("earlier-model", models[view.modelId] && view.modelId !== servedId ? describeModel(models[view.modelId]) : "");
}

// An out-of-distribution prediction is not reliable, so it counts towards no class.
function renderCounts(results, classes) {
  const container = getElement("counts");
  const focusIndex = [...container.children].indexOf(document.activeElement);
  const buttons = classes.map((className) => {
    const count = results.filter((result) => result.prediction === className && !result.unfamiliar).length;
    const isPressed = view.className === className;
    const filter = view.filter === "out-of-distribution" ? "all" : view.filter;
    return createCountButton(className, count, isPressed, { className: isPressed ? null : className, filter });
  });
  const outOfDistributionCount = results.filter((result) => result.unfamiliar).length;
  if (outOfDistributionCount) {
    const isPressed = view.filter === "out-of-distribution";
    const changes = { className: null, filter: isPressed ? "all" : "out-of-distribution" };
    buttons.push(createCountButton("Out-of-distribution", outOfDistributionCount, isPressed, changes));
    buttons.at(-1).className = "out-of-distribution";
  }
  container.replaceChildren(...buttons);
  container.children[focusIndex]?.focus({ preventScroll: true });
}

function createCountButton(label, count, isPressed, viewChanges) {
  return createElement("button", { ariaPressed: isPressed, onclick: () => updateView(viewChanges) },
    createElement("bdi", {}, label), createElement("b", {}, formatCount(count)));
}

// On a small screen the first result of a batch would be below the viewport.
function revealBatch(visibleResults) {
  const result = visibleResults.find(({ batch }) => batch === batchToReveal);
  if (!result) return;
  batchToReveal = null;
  const card = cards.get(result);
  if (result === visibleResults[0]) (card.querySelector(".prediction") ?? card).scrollIntoView({ block: "nearest" });
}

function saveState() {
  if (getElement("summary").hidden) return;
  const isSaved = session.saveState({
    results: table.rows,
    models: Object.fromEntries(listModelIds().map((modelId) => [modelId, models[modelId]])),
    unsentCount: unsentCount + queue.size,
    nextId,
    view,
  });
  getElement("unsaved").hidden = Boolean(isSaved);
}

function updateView(changes) {
  Object.assign(view, changes);
  render();
}

function downloadCsv() {
  const rows = applyView(table.selectByModel(view.modelId), view).map((result) => result.csvRow ?? "");
  const href = URL.createObjectURL(new Blob([models[view.modelId].csv_header, ...rows], { type: "text/csv" }));
  createElement("a", { href, download: "predictions.csv" }).click();
  URL.revokeObjectURL(href);
}

function reconnect() {
  queue.retry();
  checkServer();
}

const hasUnsentFiles = () => queue.size > 0 || hasStagedFiles();

for (const id of ["files", "directory"]) {
  getElement(id).addEventListener("change", ({ target }) => {
    addFiles(listSelectedFiles(target.files));
    target.value = "";
  });
}
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    getElement("drop").classList.toggle("over", type === "dragover");
    if (type === "drop" && servedModel && event.dataTransfer.files.length) {
      listDroppedFiles(event.dataTransfer).then(addFiles);
    }
  });
}
for (const id of VIEW_CONTROLS) {
  getElement(id).addEventListener("input", ({ target }) => {
    const clearsClass = target.value === "out-of-distribution";
    updateView({ [id]: target.value, className: clearsClass ? null : view.className });
  });
}
getElement("model").addEventListener("input", ({ target }) => updateView({ modelId: target.value, className: null }));
getElement("download").addEventListener("click", downloadCsv);
getElement("clear").addEventListener("click", clearResults);
getElement("undo").addEventListener("click", undoClear);
getElement("retry").addEventListener("click", reconnect);
getElement("skip").addEventListener("click", () => queue.skip());
getElement("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  session.setToken(getElement("token").value);
  event.target.reset();
  reconnect();
});
// The link of a restarted server differs only in its token.
addEventListener("hashchange", reconnect);
// File handles do not survive a navigation.
getElement("api-link").addEventListener("click", ({ target }) => {
  target.target = hasUnsentFiles() ? "_blank" : "";
});
addEventListener("beforeunload", (event) => {
  if (hasUnsentFiles()) event.preventDefault();
});
addEventListener("pagehide", saveState);

initializeForm(addRequests);
for (const result of stored.results ?? []) insertResult(result, session.loadThumbnails(result.id), true);
render();
pollServer();
