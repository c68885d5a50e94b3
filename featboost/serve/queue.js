// Sends jobs one at a time. A failure that is not the input's pauses the queue and loses no job.

import { InputError } from "./client.js";

const SLOW_RESPONSE_MS = 8000;
const FIRST_TIMEOUT_MS = 60_000;
const FIRST_RETRY_MS = 500;
const MAX_RETRY_MS = 4000;

export class JobQueue {
  // Why the queue is not advancing, as `{ message, status }`, or null.
  pause = null;
  #jobs = new Map();
  #handlers;
  #controller = new AbortController();
  #isRunning = false;

  // `send(job, signal)` returns a result for `onResult(job, result)`.
  // `onRejection(job, message)` is called for a bad input, and `onChange()` when `pause` changes.
  constructor(handlers) {
    this.#handlers = handlers;
  }

  get size() {
    return this.#jobs.size;
  }

  get currentJob() {
    return this.#jobs.values().next().value;
  }

  // A job whose `stamp` is already queued is not added again.
  add(jobs) {
    for (const job of jobs) {
      if (!this.#jobs.has(job.stamp)) this.#jobs.set(job.stamp, job);
    }
    if (!this.#isRunning) this.#run();
  }

  // Returns the removed jobs.
  clear() {
    const jobs = [...this.#jobs.values()];
    this.#jobs.clear();
    this.pause = null;
    this.retry();
    return jobs;
  }

  // Ends the current request or delay, so that the next attempt starts at once.
  retry() {
    this.#controller.abort();
  }

  skip() {
    const job = this.currentJob;
    if (!job) return;
    const cause = this.pause?.message ?? "";
    this.#jobs.delete(job.stamp);
    this.pause = null;
    this.#handlers.onRejection(job, `Skipped. ${cause}`);
    this.retry();
  }

  async #run() {
    this.#isRunning = true;
    let retryMs = FIRST_RETRY_MS;
    let timeoutMs = FIRST_TIMEOUT_MS;
    while (this.size) {
      const job = this.currentJob;
      this.#controller = new AbortController();
      const { signal } = this.#controller;
      const timeout = AbortSignal.timeout(timeoutMs);
      const { result, error } = await this.#attempt(job, AbortSignal.any([signal, timeout]));
      if (signal.aborted) continue;
      if (!error || error instanceof InputError) {
        this.#jobs.delete(job.stamp);
        this.pause = null;
        retryMs = FIRST_RETRY_MS;
        if (error) this.#handlers.onRejection(job, error.message);
        else this.#handlers.onResult(job, result);
        continue;
      }
      // A large upload may need longer than the timeout, so each expiry doubles it.
      if (timeout.aborted) timeoutMs *= 2;
      this.#setPause({ message: error.message, status: error.status });
      await sleep(retryMs, signal);
      retryMs = Math.min(2 * retryMs, MAX_RETRY_MS);
      // Status 500 may be specific to this job, which must not block the others.
      if (error.status === 500 && !signal.aborted) {
        this.#jobs.delete(job.stamp);
        this.#jobs.set(job.stamp, job);
      }
    }
    this.#isRunning = false;
  }

  async #attempt(job, signal) {
    const message = `The server has not answered for ${SLOW_RESPONSE_MS / 1000} seconds. It is busy or has hung.`;
    const timer = setTimeout(() => this.#setPause({ message }), SLOW_RESPONSE_MS);
    try {
      return { result: await this.#handlers.send(job, signal) };
    } catch (error) {
      return { error };
    } finally {
      clearTimeout(timer);
    }
  }

  #setPause(pause) {
    this.pause = pause;
    this.#handlers.onChange();
  }
}

function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    signal.addEventListener("abort", resolve);
  });
}
