/** Keeps the newest released model of one population, in memory and in the browser's storage. */

import { Connection, Interrupted, requireProtocol } from "./connection.js";
import { resultOfRequest } from "./database.js";
import { DeviceError, messageOf } from "./errors.js";
import { bytesOf, requireProgram } from "./hashing.js";
import { readPredictionManifest } from "./manifest.js";
import { isCount } from "./terms.js";
import { between, sleep } from "./waiting.js";

/** @import { Access } from "./connection.js" */
/** @import { Database } from "./database.js" */

/**
 * @typedef {object} OutputPrediction
 * @property {Float32Array} values The model's own output, flat.
 * @property {Float32Array | null} probabilities Of each class; for a sequence, at each position. Null with no classes.
 * @property {number | null} classIndex The likeliest. Null for a sequence, or with no classes.
 * @property {string | null} className Null too if the task names no classes.
 * @property {number[] | null} classIndices The likeliest at each position.
 * @property {string[]} classNames All of them, in the order of `probabilities`.
 */

/** @typedef {OutputPrediction & {round: number, outputs: Record<string, OutputPrediction>}} Prediction */

/** @typedef {Record<typeof FILES[number], string>} Addresses */
/** @typedef {{jobId: string, round: number, addresses: Addresses}} Release */
/** @typedef {Release & Record<keyof Addresses, Blob>} Model */
/** @typedef {Release & Record<keyof Addresses, Uint8Array<ArrayBuffer>>} StoredModel Not every browser stores a Blob. */

/**
 * @typedef {object} ModelListeners
 * @property {(model: Model) => Promise<void>} load
 * @property {(round: number) => void} onModel
 * @property {(reason: string) => void} onFailure
 */

const FILES = /** @type {const} */ (["manifest", "program", "weights"]);
const OFFERS_OF_AN_OLDER_ROUND = 3;

export class ModelCache {
  #connection;
  #population;
  #database;
  #signal;
  #listeners;
  /** @type {Model | null} */
  #model = null;
  /** @type {Promise<unknown> | null} Settles once storage, and then if need be the server, has been asked. */
  #firstLook = null;
  /** @type {Model | null} The newest that was downloaded. */
  #candidate = null;
  #hasTimer = false;
  #whyNone = "it was erased";
  #olderOffers = 0;
  #failures = 0;

  /**
   * @param {Access} access
   * @param {Database} database
   * @param {AbortSignal} signal
   * @param {ModelListeners} listeners
   */
  constructor(access, database, signal, listeners) {
    this.#connection = new Connection(access);
    this.#population = access.populationName;
    this.#database = database;
    this.#signal = signal;
    this.#listeners = listeners;
  }

  /**
   * Asks on a timer alone, so the server learns nothing of the examples, or of an invitation. Ends with the signal.
   * @param {number} seconds
   */
  async follow(seconds) {
    this.#hasTimer = true;
    const restored = this.#restore();
    let look = restored.then(() => this.#look(seconds));
    this.#firstLook = restored.then(() => (this.#model ? 0 : look));
    for (;;) {
      await sleep(await look, this.#signal);
      look = this.#look(seconds);
    }
  }

  async current() {
    if (!this.#model) await (this.#firstLook ??= this.#restore().then(() => this.#look(0)));
    if (!this.#hasTimer) this.#firstLook = null;
    if (!this.#model) throw new DeviceError(`there is no model to predict with yet: ${this.#whyNone}`);
    return this.#model;
  }

  /** After an erasure. */
  forget() {
    this.#model = this.#candidate = this.#firstLook = null;
  }

  async #restore() {
    const stored = await this.#database
      .transaction(["models"], "readonly", (models) => resultOfRequest(models.get(this.#population)))
      .catch(() => null); // A model needs no storage, except to work offline.
    if (stored) this.#use(inBlobs(stored));
  }

  /**
   * Returns the seconds until the next look. They are fewer while there is no model, unless the server says so.
   * @param {number} seconds
   */
  async #look(seconds) {
    const usual = between(1, 1.2) * seconds;
    try {
      await this.#update();
      this.#failures = 0;
      return usual;
    } catch (failure) {
      this.#whyNone = messageOf(failure);
      if (!(failure instanceof Interrupted)) {
        if (!this.#signal.aborted) this.#listeners.onFailure(this.#whyNone);
        return usual;
      }
      const pause = failure.pause(++this.#failures);
      if (failure.status === "NO_JOB") this.#whyNone = `the server has none for '${this.#population}'`;
      else if (failure.seconds !== undefined) return this.#model ? Math.max(pause, usual) : pause;
      return this.#model ? usual : Math.min(pause, usual);
    }
  }

  async #update() {
    const answer = await this.#connection.post("model", { job_name: this.#population }, this.#signal);
    const { job_id: jobId, round } = answer;
    requireProtocol(isCount(round));
    const old = this.#model;
    // A gateway may lag behind the last one. But if every answer is older, the task has started again.
    this.#olderOffers = old && old.jobId === jobId && round < old.round ? this.#olderOffers + 1 : 0;
    if (this.#olderOffers && this.#olderOffers < OFFERS_OF_AN_OLDER_ROUND) return;
    if (old && old.round === round && FILES.every((name) => old.addresses[name] === answer[name])) return;
    const [manifest, program, weights] = await Promise.all(
      FILES.map(async (name) => {
        const isHeld = old && old.addresses[name] === answer[name];
        return bytesOf(
          isHeld ? old[name] : await this.#connection.blob(answer[name], this.#signal, { cache: "no-store" }),
        );
      }),
    );
    const described = readPredictionManifest(manifest);
    await requireProgram(described, program);
    if (described.population_name !== this.#population) {
      throw new DeviceError(
        `the server offers the model of '${String(described.population_name).slice(0, 100)}'`,
      );
    }
    if (weights.length !== 4 * described.weights_size) {
      throw new DeviceError("the model's weights do not fit its program");
    }
    const addresses = { manifest: answer.manifest, program: answer.program, weights: answer.weights };
    const keeping = this.#keep({ jobId, round, addresses, manifest, program, weights });
    if (!old) await keeping; // Otherwise it waits for the worker, and training must not move the timer.
  }

  /**
   * A model that does not load never replaces one that works.
   * @param {StoredModel} stored
   */
  async #keep(stored) {
    const model = (this.#candidate = inBlobs(stored));
    try {
      if (this.#model) await this.#listeners.load(model);
      if (this.#candidate !== model) return;
      await this.#database
        .transaction(["models"], "readwrite", (models) => models.put(stored, this.#population))
        .finally(() => this.#candidate === model && this.#use(model));
    } catch (failure) {
      this.#listeners.onFailure(messageOf(failure));
    }
  }

  /** @param {Model} model */
  #use(model) {
    // It is loaded now, so that the first prediction needs no network.
    if (!this.#model)
      this.#listeners.load(model).catch((failure) => this.#listeners.onFailure(messageOf(failure)));
    this.#model = model;
    if (!this.#signal.aborted) this.#listeners.onModel(model.round);
  }
}

/**
 * @param {StoredModel} stored
 * @returns {Model}
 */
function inBlobs(stored) {
  const [manifest, program, weights] = FILES.map((name) => new Blob([stored[name]]));
  return { ...stored, manifest, program, weights };
}
