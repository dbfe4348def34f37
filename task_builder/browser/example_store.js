/** The raw examples that an app has added for one population. */

import { keysOf, resultOfRequest } from "./database.js";
import { DeviceError } from "./errors.js";
import { isList } from "./examples.js";

/** @import { Database } from "./database.js" */
/** @import { Example } from "./examples.js" */

/** @typedef {{population: string, maxExamples: number, maxAgeDays: number}} StoreSettings */

const DAY = 86_400_000;

export class ExampleStore {
  #database;
  #settings;

  /**
   * @param {Database} database
   * @param {StoreSettings} settings
   */
  constructor(database, settings) {
    this.#database = database;
    this.#settings = settings;
  }

  /** @param {Example} example */
  async add(example) {
    const entry = { population: this.#settings.population, addedAt: Date.now(), example: copyOf(example) };
    await this.#database.transaction(["examples"], "readwrite", (store) => {
      store.add(entry);
      return this.#prune(store);
    });
  }

  count() {
    return this.#database.transaction(["examples"], "readwrite", (store) => this.#prune(store));
  }

  /** @returns {Promise<Example[]>} The oldest first. */
  read() {
    return this.#database.transaction(["examples"], "readwrite", async (store) => {
      await this.#prune(store);
      const entries = await resultOfRequest(store.index("added").getAll(keysOf(this.#settings.population)));
      return entries.map(({ example }) => example);
    });
  }

  async erase() {
    await this.#database.transaction(["examples"], "readwrite", (store) => this.#prune(store, 0));
  }

  /**
   * Deletes the expired, and the oldest beyond `most`. Returns how many are left.
   * @param {IDBObjectStore} store
   */
  async #prune(store, most = this.#settings.maxExamples) {
    const { population, maxAgeDays } = this.#settings;
    const index = store.index("added");
    const tooOld = IDBKeyRange.bound([population], [population, Date.now() - maxAgeDays * DAY]);
    const [count, expired] = await Promise.all(
      [keysOf(population), tooOld].map((range) => resultOfRequest(index.count(range))),
    );
    const surplus = Math.max(count - most, expired);
    if (surplus) {
      for (const key of await resultOfRequest(index.getAllKeys(keysOf(population), surplus)))
        store.delete(key);
    }
    return count - surplus;
  }
}

/**
 * Plain data, taken at once: the app may use its arrays again, and a framework's proxies cannot be stored.
 * @param {Example} example
 * @returns {Example}
 */
export function copyOf(example) {
  if (typeof example !== "object" || example === null || isList(example)) {
    throw new DeviceError(
      "an example is an object with a value for each feature, such as { x: [0, 1], y: 3 }",
    );
  }

  /** @type {(name: string, value: unknown) => unknown} */
  const copied = (name, value) => {
    if (Array.isArray(value)) return Array.from(value, (each) => copied(name, each));
    if (isList(value)) return /** @type {Float32Array} */ (value).slice();
    if (value === null || !["object", "function", "symbol"].includes(typeof value)) return value;
    throw new DeviceError(`the example's '${name}' must be a number, text, null, or an array of those`);
  };

  return Object.fromEntries(Object.entries(example).map(([name, value]) => [name, copied(name, value)]));
}
