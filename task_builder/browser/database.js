/** The origin's IndexedDB database, which its tabs and workers share. */

import { DeviceError, messageOf } from "./errors.js";

const FORMAT_VERSION = 1;

/** @typedef {"tasks" | "uploads" | "consent" | "examples" | "models"} StoreName */

export class Database {
  /** @param {string} [name] */
  constructor(name = "task_builder") {
    /** @readonly */
    this.name = name;
  }

  /**
   * Returns once the changes are on disk. If `work` throws, there are none.
   *
   * Each has a connection of its own, since iOS drops one that is kept while the page is in the background.
   * @template T
   * @param {StoreName[]} names
   * @param {IDBTransactionMode} mode
   * @param {(...stores: IDBObjectStore[]) => T | Promise<T>} work It may await only requests of these stores.
   * @returns {Promise<T>}
   */
  async transaction(names, mode, work) {
    let connection;
    try {
      connection = await this.#open();
      const transaction = connection.transaction(names, mode, { durability: "strict" });
      const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
      let outcome;
      try {
        outcome = await work(...names.map((name) => transaction.objectStore(name)));
      } catch (failure) {
        if (!transaction.error) transaction.abort();
        throw failure;
      }
      if ((await ended).type === "abort") throw transaction.error ?? new DOMException("it was aborted");
      return outcome;
    } catch (cause) {
      if (connection && !(cause instanceof DOMException)) throw cause;
      throw new DeviceError(
        cause instanceof DOMException && cause.name === "VersionError"
          ? `a newer task_builder wrote the database '${this.name}'; upgrade it`
          : `cannot use the browser's storage, without which this device sends nothing: ${messageOf(cause)}`,
        { cause },
      );
    } finally {
      connection?.close();
    }
  }

  #open() {
    const opening = indexedDB.open(this.name, FORMAT_VERSION);
    opening.onupgradeneeded = () => {
      for (const name of ["tasks", "uploads", "consent", "models"]) opening.result.createObjectStore(name);
      opening.result
        .createObjectStore("examples", { autoIncrement: true })
        .createIndex("added", ["population", "addedAt"]);
    };
    return resultOfRequest(opening);
  }
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
export function resultOfRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * Every key that is a list, and starts with this population.
 * @param {string} population
 */
export function keysOf(population) {
  return IDBKeyRange.bound([population], [population, []]);
}
