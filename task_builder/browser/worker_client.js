/** The page's side of worker.js. It starts the worker when there is work, and again after a failure. */

import { DeviceError } from "./errors.js";
import { unlessAborted } from "./waiting.js";

/** @import { StoreSettings } from "./example_store.js" */
/** @import { Example } from "./examples.js" */
/** @import { WasmFiles } from "./litert.js" */
/** @import { Model, Prediction } from "./models.js" */
/** @import { Phase, Trainer } from "./trainer.js" */

/** @typedef {{wasmFiles: WasmFiles, storageName: string, store: StoreSettings}} WorkerSettings */

/**
 * @typedef {object} Calls
 * @property {(blob: Blob) => Promise<string>} hash
 * @property {(work: Phase, signal: AbortSignal) => Promise<void>} prepare
 * @property {Trainer["check"]} check
 * @property {Trainer["play"]} play
 * @property {(model: Model) => Promise<void>} load
 * @property {(input: {model: Model, example: Example}) => Promise<Prediction>} predict
 */

export class WorkerClient {
  #settings;
  /** @type {Worker | null} */
  #worker = null;
  /** @type {Map<number, {resolve: (output: any) => void, reject: (failure: Error) => void}>} */
  #pending = new Map();
  #lastId = 0;

  /** @param {WorkerSettings} settings */
  constructor(settings) {
    this.#settings = settings;
  }

  /**
   * @template {keyof Calls} Name
   * @param {Name} name
   * @param {Parameters<Calls[Name]>[0]} input
   * @param {AbortSignal} signal
   * @returns {Promise<Awaited<ReturnType<Calls[Name]>>>}
   */
  async call(name, input, signal) {
    signal.throwIfAborted();
    const worker = (this.#worker ??= this.#start());
    const id = ++this.#lastId;
    worker.postMessage({ id, name, input });
    try {
      const answer = new Promise((resolve, reject) => this.#pending.set(id, { resolve, reject }));
      return await unlessAborted(answer, signal);
    } finally {
      if (signal.aborted) worker.postMessage({ id });
    }
  }

  /** @param {string} reason For the calls that are under way. */
  stop(reason) {
    this.#worker?.terminate();
    this.#worker = null;
    for (const { reject } of this.#pending.values()) reject(new DeviceError(reason));
    this.#pending.clear();
  }

  #start() {
    let worker;
    try {
      // Bundlers find the worker by this very form.
      worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
    } catch (cause) {
      throw new DeviceError("cannot start the worker; serve the package from the page's origin", { cause });
    }
    worker.onerror = ({ message }) =>
      this.stop(
        `the worker failed: ${message ?? "serve worker.js from the page's origin, and allow it in worker-src"}`,
      );
    worker.onmessage = ({ data: { id, output, failure, isFatal } }) => {
      if (isFatal) return this.stop(failure);
      if (failure === undefined) this.#pending.get(id)?.resolve(output);
      else this.#pending.get(id)?.reject(new DeviceError(failure));
      this.#pending.delete(id);
    };
    worker.postMessage(this.#settings);
    return worker;
  }
}
