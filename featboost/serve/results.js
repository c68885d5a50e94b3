// The table of results, with one row per file and model, and its filters and sort orders.

import { compareNames } from "./files.js";

const isUncertain = (result, view) => (result.confidence ?? 1) < view.confidence / 100;
const FILTERS = {
  all: () => true,
  flagged: (result, view) => result.unfamiliar || isUncertain(result, view),
  uncertain: isUncertain,
  "out-of-distribution": (result) => result.unfamiliar,
  rejected: (result) => result.error,
};

// Rejected files have no value, and come last.
const compareBy = (getValue) => (first, second) =>
  Boolean(first.error) - Boolean(second.error) || getValue(first) - getValue(second);
const SORT_ORDERS = {
  added: (first, second) => second.batch - first.batch || first.id - second.id,
  "confidence-ascending": compareBy((result) => result.confidence),
  "confidence-descending": compareBy((result) => -result.confidence),
  "value-ascending": compareBy((result) => result.prediction),
  "value-descending": compareBy((result) => -result.prediction),
  name: compareNames,
};

export function applyView(results, view) {
  const matchesClass = (result) =>
    view.className === null || (result.prediction === view.className && !result.unfamiliar);
  return results
    .filter((result) => FILTERS[view.filter](result, view) && matchesClass(result))
    .sort(SORT_ORDERS[view.sort]);
}

// A series is named by its first slice, which need not be the first file of its job.
const getBaseName = ({ name, jobName = name }) => jobName.slice(jobName.lastIndexOf("/") + 1);

// Whether `next` is a new result for the input of `previous`. Different files may share a name.
function isSameInput(previous, next) {
  if (previous.error) return previous.name === next.jobName && previous.batch !== next.batch;
  if (previous.model !== next.model || previous.hash !== next.hash) return false;
  if (previous.name === next.name) return true;
  // A file has a longer path when its parent directory is added later.
  const isSuffix = previous.name.endsWith(`/${next.name}`) || next.name.endsWith(`/${previous.name}`);
  return isSuffix && previous.batch !== next.batch;
}

export class ResultTable {
  #rows = new Set();
  #rowsByBaseName = new Map();

  get rows() {
    return [...this.#rows];
  }

  has(result) {
    return this.#rows.has(result);
  }

  // Returns the row that `result` replaces, if any.
  insert(result) {
    const namesakes = this.#getNamesakes(result);
    const replaced = namesakes.find((previous) => isSameInput(previous, result));
    this.#rows.delete(replaced);
    this.#rows.add(result);
    this.#rowsByBaseName.set(getBaseName(result), [...namesakes.filter((row) => row !== replaced), result]);
    return replaced;
  }

  // Whether the model has already predicted this job, so that it need not be sent again.
  hasPrediction(job, modelId) {
    return this.#getNamesakes(job)
      .some((row) => row.stamp === job.stamp && row.model === modelId && (row.explain || !job.explain));
  }

  selectByModel(modelId) {
    return this.rows.filter((result) => result.error || result.model === modelId);
  }

  #getNamesakes(result) {
    return this.#rowsByBaseName.get(getBaseName(result)) ?? [];
  }
}
