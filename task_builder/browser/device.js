/** All that an app needs: its examples, its user's consent, training in a worker, and predictions. */

import { Database, keysOf, resultOfRequest } from "./database.js";
import { DeviceError, messageOf, Refused } from "./errors.js";
import { guarded } from "./events.js";
import { copyOf, ExampleStore } from "./example_store.js";
import { PrivacyRecord } from "./limits.js";
import { wasmFiles } from "./litert_on_page.js";
import { ModelCache } from "./models.js";
import { Participant } from "./participant.js";
import { between, sleep } from "./waiting.js";
import { WorkerClient } from "./worker_client.js";

/** @import { Access } from "./connection.js" */
/** @import { Listener } from "./events.js" */
/** @import { Example } from "./examples.js" */
/** @import { Limits, Spending } from "./limits.js" */
/** @import { Prediction } from "./models.js" */

const FIRST_RETRY_SECONDS = 30; // After a failure that waiting seldom mends.

/**
 * @typedef {object} DeviceSettings
 * @property {Limits} [limits]
 * @property {string} [keyholderKeys] The text of one or more keyholder.pub, which must come with the app and not from
 *   the server. The device then joins only tasks that one of them has signed, and masks all that it sends.
 * @property {number} [maxExamples] Beyond it the oldest go. By default 1,000.
 * @property {number} [maxAgeDays] Of an example. By default 30.
 * @property {() => boolean | Promise<boolean>} [conditions] Asked before each poll. It must not depend on examples.
 * @property {string[]} [phases] Those to take part in. By default, both.
 * @property {number | null} [modelSeconds] Between looks for a newer model. By default 3,600. Null for no timer.
 * @property {number} [nextTaskSeconds] Between looks for a task, after one is done or refused. By default 600.
 * @property {string | URL} [wasmUrl] Of the wasm folder of `@litertjs/core`.
 * @property {string} [storageName] For a page that plays several devices. Each name has a record of its own.
 * @property {Listener} [onEvent]
 */

/** @typedef {Access & DeviceSettings} DeviceOptions */

/**
 * Make one as the page loads, whatever it holds. It trains by itself whenever its user's consent is stored.
 *
 *     const device = new Device({ url, populationName: "digits", token });
 *     await device.addExample({ x: pixels, y: "seven" });
 *     await device.setConsent(true);
 *     const { className } = await device.predict({ x: pixels });
 */
export class Device {
  #population;
  #database;
  #record;
  #examples;
  #worker;
  #participant;
  #models;
  #tell;
  #nextTaskSeconds;
  #otherTabs;
  #closing = new AbortController();
  /** @type {AbortController | null} */
  #training = null;

  /**
   * @param {DeviceOptions} options
   * @throws {DeviceError} An option is wrong, or this is no browser.
   */
  constructor(options) {
    const { maxExamples = 1000, maxAgeDays = 30, modelSeconds = 3600, nextTaskSeconds = 600 } = options;
    requirePositive({ maxExamples, maxAgeDays, modelSeconds: modelSeconds ?? 1, nextTaskSeconds });
    if (!globalThis.isSecureContext) {
      throw new DeviceError("a Device needs a browser, and a page from https or localhost");
    }
    const population = (this.#population = options.populationName);
    const database = (this.#database = new Database(options.storageName));
    const store = { population, maxExamples: Math.floor(maxExamples), maxAgeDays };
    const { signal } = this.#closing;
    this.#nextTaskSeconds = nextTaskSeconds;
    this.#tell = guarded(options.onEvent);
    this.#record = new PrivacyRecord(database, population, options.limits);
    this.#examples = new ExampleStore(database, store);
    this.#worker = new WorkerClient({
      wasmFiles: wasmFiles(options.wasmUrl),
      storageName: database.name,
      store,
    });
    this.#participant = new Participant(options, {
      record: this.#record,
      trainer: {
        prepare: (work, signal) => this.#worker.call("prepare", work, signal),
        check: (work, signal) => this.#worker.call("check", work, signal),
        play: (work, signal) => this.#worker.call("play", work, signal),
      },
      hash: (blob, signal) => this.#worker.call("hash", blob, signal),
      storageName: database.name,
      tell: this.#tell,
      phases: options.phases,
      keyholderKeys: options.keyholderKeys,
      conditions: options.conditions,
      hasConsent: () => this.hasConsent(),
    });
    this.#models = new ModelCache(options, database, signal, {
      load: (model) => this.#worker.call("load", model, signal),
      onModel: (round) => this.#tell({ type: "model", round }),
      onFailure: (reason) => this.#fail("model", reason),
    });
    this.#otherTabs = new BroadcastChannel(JSON.stringify([database.name, population]));
    this.#otherTabs.onmessage = ({ data }) => {
      if (data === "erased") this.#models.forget();
      this.#followConsent();
    };
    if (modelSeconds !== null)
      this.#models.follow(modelSeconds).catch((failure) => this.#fail("model", failure));
    this.#examples.count().catch(() => {}); // Deletes the expired. The next line reports a storage that fails.
    this.#followConsent();
  }

  /**
   * Stores it on the device. Whether it fits a task is found in each round, and told in a "problem" event.
   * @param {Example} example Raw values, by the names of the task's features or columns. A label may be a class's name.
   */
  addExample(example) {
    return this.#examples.add(example);
  }

  countExamples() {
    return this.#examples.count();
  }

  eraseExamples() {
    return this.#examples.erase();
  }

  /**
   * It is stored, and holds in every tab and on later visits.
   * @param {boolean} agreed
   */
  async setConsent(agreed) {
    if (typeof agreed !== "boolean") throw new DeviceError("setConsent takes true or false");
    if (!agreed) this.#stopTraining();
    await this.#database.transaction(["consent"], "readwrite", (consent) =>
      agreed ? consent.put(true, this.#population) : consent.delete(this.#population),
    );
    await this.#announce("consent");
  }

  /** @returns {Promise<boolean>} */
  hasConsent() {
    return this.#database.transaction(["consent"], "readonly", async (consent) =>
      Boolean(await resultOfRequest(consent.get(this.#population))),
    );
  }

  /**
   * Runs the newest model that the device has. It needs no consent, and the example stays on the device.
   * @param {Example} example
   * @returns {Promise<Prediction>} Of the model's first output, with all of them in `outputs`.
   * @throws {DeviceError} There is no model yet, or the example does not fit it.
   */
  async predict(example) {
    const { signal } = this.#closing;
    signal.throwIfAborted();
    return this.#worker.call(
      "predict",
      { example: copyOf(example), model: await this.#models.current() },
      signal,
    );
  }

  /** @returns {Promise<Spending>} Over all the tasks that this origin has joined. */
  spending() {
    return this.#record.spending();
  }

  /** Erases the examples, consent, stored uploads and model. What was spent stays, or this would reset the limits. */
  async erase() {
    this.#stopTraining();
    await this.#database.transaction(
      ["consent", "uploads", "models"],
      "readwrite",
      (consent, uploads, models) => {
        consent.delete(this.#population);
        uploads.delete(keysOf(this.#population));
        models.delete(this.#population);
      },
    );
    await this.#examples.erase();
    this.#models.forget();
    await this.#announce("erased");
  }

  /** Ends this object's requests and its worker. All that is stored stays. */
  close() {
    const reason = "the device is closed";
    this.#closing.abort(new DeviceError(reason));
    this.#stopTraining();
    this.#worker.stop(reason);
    this.#otherTabs.close();
  }

  /** @param {"consent" | "erased"} news */
  async #announce(news) {
    // This object's own channel may be closed, and the other tabs must hear all the same.
    const channel = this.#closing.signal.aborted
      ? new BroadcastChannel(this.#otherTabs.name)
      : this.#otherTabs;
    channel.postMessage(news);
    if (channel !== this.#otherTabs) channel.close();
    await this.#followConsent();
  }

  async #followConsent() {
    const agreed = await this.hasConsent().catch((failure) => this.#fail("training", failure));
    if (!agreed || this.#closing.signal.aborted) return this.#stopTraining();
    if (this.#training) return;
    this.#training = new AbortController();
    this.#train(this.#training.signal).catch(() => {}); // Only the signal ends it.
  }

  #stopTraining() {
    this.#training?.abort();
    this.#training = null;
  }

  /**
   * Takes part in each of the population's tasks in turn.
   * @param {AbortSignal} signal
   */
  async #train(signal) {
    for (let failures = 0; ;) {
      let seconds = this.#nextTaskSeconds;
      try {
        await this.#participant.takePart(signal);
        failures = 0;
      } catch (failure) {
        signal.throwIfAborted();
        if (!(failure instanceof Refused)) {
          seconds = Math.min(seconds, FIRST_RETRY_SECONDS * 2 ** failures++);
          this.#fail("training", failure);
        }
      }
      await sleep(between(1, 1.2) * seconds, signal);
    }
  }

  /**
   * @param {"training" | "model"} during
   * @param {unknown} failure
   */
  #fail(during, failure) {
    if (!this.#closing.signal.aborted) this.#tell({ type: "failed", during, reason: messageOf(failure) });
  }
}

/** @param {Record<string, unknown>} options */
function requirePositive(options) {
  for (const [name, value] of Object.entries(options)) {
    if (typeof value !== "number" || !(value > 0)) throw new DeviceError(`${name} must be a number above 0`);
  }
}
