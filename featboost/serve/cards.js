// Renders one result, and describes a model.

import { createElement, formatCount, getElement } from "./dom.js";

export const hasClasses = (model) => model.classes.length > 0;
export const hasLabels = (model) => model.labels.length > 0;
export const isPatientModel = (model) => model.prediction_unit === "patients";
export const isVolumeModel = (model) => model.prediction_unit === "slides";

export function describeModel(model) {
  const unit = model.unit ? `, in ${model.unit}` : "";
  const outputs = {
    number: `It predicts ${model.outcome}${unit}.`,
    survival: "It predicts a log relative hazard: above 0 is more than the median risk in training.",
  };
  const output = hasLabels(model)
    ? `It predicts ${model.labels.length} labels: ${model.labels.join(", ")}.`
    : outputs[model.target] ?? `It predicts one of: ${model.classes.join(", ")}.`;
  return `Fitted on ${formatCount(model.n_images)} ${model.prediction_unit}. ${output}`;
}

// `images` is a list of `{ src, alt, caption }`, or null if the tab could not store them.
export function createCard(result, model, images) {
  if (result.error) {
    return createElement("section", { className: "rejected" },
      createElement("bdi", { className: "muted name" }, result.name),
      createElement("p", { className: "bad" }, result.error));
  }
  const card = getElement("result").content.firstElementChild.cloneNode(true);
  card.querySelector(".name").textContent = result.name;
  card.querySelector("h2").textContent = formatPrediction(result, model);
  card.querySelector(".banner").hidden = !result.unfamiliar;
  card.querySelector(".details").append(...listDetails(result, model).map((text) => createElement("p", {}, text)));
  const probabilities = Object.entries(result.probabilities).sort((first, second) => second[1] - first[1]);
  for (const [name, probability] of probabilities) {
    card.querySelector(".probabilities").append(
      createElement("bdi", {}, name),
      createElement("progress", { value: probability, ariaLabel: name }),
      createElement("output", {}, formatPercentage(probability)),
    );
  }
  for (const [name, label] of Object.entries(result.labels ?? {})) {
    const isNumber = label.confidence === null;
    const text = `${name}: ${isNumber ? formatValue(label.prediction, model) : label.prediction}`;
    card.querySelector(".probabilities").append(
      createElement("bdi", {}, text),
      isNumber ? createElement("span") : createElement("progress", { value: label.confidence, ariaLabel: text }),
      createElement("output", {}, isNumber ? "" : formatPercentage(label.confidence)),
    );
  }
  addImages(card, result, model, images);
  return card;
}

function addImages(card, result, model, images) {
  const container = card.querySelector(".images");
  const legend = card.querySelector(".legend");
  for (const { src, alt, caption } of images ?? []) {
    const captions = caption ? [createElement("figcaption", {}, createElement("bdi", {}, caption))] : [];
    container.append(createElement("figure", {}, createElement("img", { src, alt }), ...captions));
  }
  const subject = hasClasses(model) ? "the prediction" : "a higher value";
  if (!images) {
    legend.textContent = "This tab had no room to store the image.";
  } else if (hasLabels(model)) {
    legend.remove();
  } else if (images[0]?.caption) {
    container.classList.add("instances");
    legend.textContent = `The top-scoring images. A positive score is evidence for ${subject}.`;
  } else if (result.explain) {
    legend.lastChild.textContent = ` ${subject}`;
  } else {
    legend.remove();
  }
}

function formatPrediction({ prediction }, model) {
  if (hasLabels(model)) return `${model.labels.length} labels`;
  return hasClasses(model) ? prediction : formatValue(prediction, model);
}

function formatValue(prediction, model) {
  const value = Number(prediction.toPrecision(4));
  if (model.target === "survival") return `${prediction > 0 ? "High" : "Low"} risk (${value})`;
  return model.unit ? `${value} ${model.unit}` : String(value);
}

function listDetails(result, model) {
  const details = [];
  if (model.threshold !== null) {
    details.push(`${model.positive_class} is predicted from a probability of ${formatPercentage(model.threshold)}.`);
  }
  if (result.summary) details.push(result.summary);
  return [...details, ...result.notes];
}

function formatPercentage(fraction) {
  if (fraction > 0.999) return ">99.9%";
  if (fraction < 0.001) return "<0.1%";
  return `${(100 * fraction).toFixed(1)}%`;
}
