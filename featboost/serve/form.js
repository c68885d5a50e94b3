// The form for a model of patients or with covariates. It collects one patient's files and values.

import { isPatientModel, isVolumeModel } from "./cards.js";
import { findLimitError } from "./client.js";
import { createElement, formatCount, getElement, setText } from "./dom.js";
import { getFileStamp, groupUploads } from "./files.js";

const uploadsByStamp = new Map();
let model = null;

export const needsForm = (model) => isPatientModel(model) || model.covariates.length > 0;
export const hasStagedFiles = () => uploadsByStamp.size > 0;

// A job can only be sent to a model with the same input signature.
export const getInputSignature = (model) =>
  JSON.stringify([isPatientModel(model), model.covariates.map(({ name }) => name)]);

export function configureForm(nextModel) {
  model = nextModel;
  getElement("patient-form").hidden = !needsForm(model);
  getElement("patient-field").hidden = !isPatientModel(model);
  getElement("patient").required = isPatientModel(model);
  getElement("explain-field").hidden = isPatientModel(model);
  getElement("covariates").replaceChildren(...model.covariates.map(createField));
  setText("drop-prompt", needsForm(model)
    ? "Drop one patient's images or directory here, or click to choose"
    : "Drop images or a directory here, or click to choose");
  if (!needsForm(model)) uploadsByStamp.clear();
  renderForm();
}

function createField({ name, categories }) {
  const control = categories.length
    ? createElement("select", {}, new Option("missing", ""), ...categories.map((value) => new Option(value, value)))
    : createElement("input", { type: "number", step: "any", placeholder: "missing" });
  return createElement("label", {}, createElement("bdi", {}, name), control);
}

export function stageFiles(uploads) {
  for (const upload of uploads) uploadsByStamp.set(getFileStamp(upload), upload);
  const { name } = uploads[0];
  if (name.includes("/")) getElement("patient").value ||= name.split("/")[0];
  renderForm();
  getElement("patient-form").scrollIntoView({ block: "nearest" });
}

function renderForm() {
  const uploads = [...uploadsByStamp.values()];
  const limitError = isPatientModel(model) ? findLimitError(uploads, model) : null;
  setText("staged", limitError ?? `${formatCount(uploads.length)} ${uploads.length === 1 ? "file" : "files"} added.`);
  getElement("staged").classList.toggle("bad", Boolean(limitError));
  getElement("submit").disabled = !uploads.length || Boolean(limitError);
}

// `onSubmit` receives a list of `{ name, uploads, fields, summary }`, one for each request.
export function initializeForm(onSubmit) {
  const form = getElement("patient-form");
  form.addEventListener("reset", () => {
    uploadsByStamp.clear();
    renderForm();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit(readRequests());
    form.reset();
  });
}

function readRequests() {
  const uploads = [...uploadsByStamp.values()];
  const controls = getElement("covariates").querySelectorAll("input, select");
  const fields = model.covariates.map(({ name }, index) => [name, controls[index].value]);
  const values = fields.map(([name, value]) => `${name}: ${value || "missing"}`);
  if (!isPatientModel(model)) {
    return groupUploads(uploads, isVolumeModel(model))
      .map((request) => ({ ...request, fields, summary: values.join(" · ") }));
  }
  const name = getElement("patient").value.trim();
  const summary = [`${formatCount(uploads.length)} ${uploads.length === 1 ? "file" : "files"}`, ...values].join(" · ");
  return [{ name, uploads, fields: [["patient_id", name], ...fields], summary }];
}
