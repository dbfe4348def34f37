/** A device's own record of the rounds that it has joined. With it, no server gets more than a task's terms allow. */

import { keysOf, resultOfRequest } from "./database.js";
import { DeviceError, Refused } from "./errors.js";
import { gaussianEpsilon } from "./gaussian.js";
import { taskKey } from "./terms.js";

/** @import { Database } from "./database.js" */
/** @import { Terms } from "./terms.js" */
/** @import { Result } from "./uploads.js" */

const MOST_TASKS = 100; // Or a server could state that each of its tasks is all but free.
const SLACK = 1 + 1e-6; // For a task whose ε is the total, at the same δ.

/**
 * @typedef {object} Limits What an app allows all tasks together to cost its user. Each task counts in full.
 * @property {number} [totalEpsilon] By default 10.
 * @property {number} [delta] By default 1e-6.
 * @property {boolean} [allowNoGuarantee] For trials. The device then keeps no limit for such a task.
 */

/**
 * @typedef {object} JoinedTask
 * @property {string} populationName
 * @property {number | null} epsilon As the task states it. Null if it has no guarantee.
 * @property {number | null} delta
 * @property {number} roundsJoined
 * @property {number} evaluationsJoined
 */

/**
 * @typedef {object} Spending
 * @property {number} epsilon Of all the tasks that have a guarantee, at `delta`.
 * @property {number} delta
 * @property {number} totalEpsilon
 * @property {JoinedTask[]} tasks
 */

/** @typedef {{terms: Terms | null, phase: string, round: number, broadcast: string}} Invitation */
/** @typedef {{epsilon: number, delta: number, mu: number | null}} Cost */

/**
 * @typedef {object} StoredTask
 * @property {number} order
 * @property {string} population
 * @property {Cost | null} cost
 * @property {Partial<Record<string, {joined: number, round: number, broadcast: string}>>} phases With the last round.
 */

/** The server asks for what a task's terms do not allow. */
export class Declined extends Error {}

/**
 * Costs with a μ compose exactly. The others add their ε, and use up their δ.
 * @param {Cost[]} costs
 * @param {number} delta
 */
export function totalEpsilon(costs, delta) {
  const mus = costs.flatMap(({ mu }) => mu ?? []);
  const sampled = costs.filter(({ mu }) => mu === null);
  const left = sampled.reduce((rest, cost) => rest - cost.delta, delta * SLACK);
  if (left <= 0) return Infinity;
  const gaussians = mus.length ? gaussianEpsilon(Math.hypot(...mus), Math.min(left, delta)) : 0;
  return sampled.reduce((sum, cost) => sum + cost.epsilon, gaussians);
}

/** One population's view of the record, which holds the tasks of all. */
export class PrivacyRecord {
  #database;
  #population;
  #limits;

  /**
   * @param {Database} database
   * @param {string} population
   * @param {Limits} [limits]
   */
  constructor(database, population, limits) {
    const { totalEpsilon = 10, delta = 1e-6, allowNoGuarantee = false, ...others } = limits ?? {};
    const [unknown] = Object.keys(others); // A misspelt limit must not give way to a wider default.
    if (unknown) throw new DeviceError(`limits has totalEpsilon, delta and allowNoGuarantee, not ${unknown}`);
    if (![totalEpsilon, delta].every((limit) => typeof limit === "number" && limit > 0) || delta >= 1) {
      throw new DeviceError("totalEpsilon must be above 0, and delta between 0 and 1");
    }
    this.#database = database;
    this.#population = population;
    this.#limits = { totalEpsilon, delta, allowNoGuarantee: allowNoGuarantee === true };
  }

  /**
   * A sampled task is counted now: it also spends the privacy of those whom it could have drawn.
   * The population's other tasks are over, so their stored results go.
   * @param {Terms | null} terms
   * @throws {Refused}
   */
  async admit(terms) {
    if (!terms && !this.#limits.allowNoGuarantee) {
      throw new Refused(
        `the task of '${this.#population}' states no privacy guarantee, or an earlier release built it; ` +
          "for a trial, pass limits: { allowNoGuarantee: true }",
      );
    }
    const key = taskKey(this.#population, terms);
    await this.#database.transaction(["tasks", "uploads"], "readwrite", async (tasks, uploads) => {
      const task = await this.#find(tasks, terms);
      if (terms?.mu === null) tasks.put(task, key);
      for (const stored of await resultOfRequest(uploads.getAllKeys(keysOf(this.#population)))) {
        if (/** @type {string[]} */ (stored)[1] !== key) uploads.delete(stored);
      }
    });
  }

  /**
   * Those of `phases` in which the device has a participation left.
   * @param {Terms | null} terms
   * @param {string[]} phases
   */
  async openPhases(terms, phases) {
    if (!terms) return phases;
    const task = await this.#database.transaction(["tasks"], "readonly", (tasks) => this.#find(tasks, terms));
    return phases.filter((name) => (task.phases[name]?.joined ?? 0) < terms.phases[name].max_participations);
  }

  /**
   * What the device has sent for this very round, or undefined if it may join it.
   * @param {Invitation} invitation
   * @throws {Declined}
   */
  earlierResult(invitation) {
    return this.#database.transaction(["tasks", "uploads"], "readonly", async (tasks, uploads) =>
      this.#check(await this.#find(tasks, invitation.terms), uploads, invitation),
    );
  }

  /**
   * Returns what to send, once the round is on disk. Another tab may have been first.
   * @param {Invitation} invitation
   * @param {Result} result
   * @param {boolean} needsConsent It is read in the same transaction, so that no upload is stored after an erasure.
   * @throws {Declined}
   */
  commit(invitation, result, needsConsent) {
    const { terms, phase, round, broadcast } = invitation;
    const key = taskKey(this.#population, terms);
    return this.#database.transaction(
      ["tasks", "uploads", "consent"],
      "readwrite",
      async (tasks, uploads, consent) => {
        if (needsConsent && !(await resultOfRequest(consent.get(this.#population)))) {
          throw new Declined("its user's consent is withdrawn");
        }
        const task = await this.#find(tasks, terms);
        const earlier = await this.#check(task, uploads, invitation);
        if (earlier) return earlier;
        task.phases[phase] = { joined: (task.phases[phase]?.joined ?? 0) + 1, round, broadcast };
        tasks.put(task, key);
        uploads.put(result, [task.population, key, phase]);
        return result;
      },
    );
  }

  /** They were made from the device's data. A round that is asked for again is then declined. */
  async forgetResults() {
    await this.#database.transaction(["uploads"], "readwrite", (uploads) =>
      uploads.delete(keysOf(this.#population)),
    );
  }

  /** @returns {Promise<Spending>} */
  async spending() {
    const tasks = await this.#database.transaction(["tasks"], "readonly", allTasks);
    const { delta, totalEpsilon: most } = this.#limits;
    return {
      epsilon: totalEpsilon(costsOf(tasks), delta),
      delta,
      totalEpsilon: most,
      tasks: tasks.map(({ population, cost, phases }) => ({
        populationName: population,
        epsilon: cost?.epsilon ?? null,
        delta: cost?.delta ?? null,
        roundsJoined: phases.training?.joined ?? 0,
        evaluationsJoined: phases.evaluation?.joined ?? 0,
      })),
    };
  }

  /**
   * The task as it is stored; or a new one, if there is room for it.
   * @param {IDBObjectStore} tasks
   * @param {Terms | null} terms
   * @returns {Promise<StoredTask>}
   */
  async #find(tasks, terms) {
    const stored = await resultOfRequest(tasks.get(taskKey(this.#population, terms)));
    if (stored) return stored;
    const others = await allTasks(tasks);
    const cost = terms && { epsilon: terms.epsilon, delta: terms.delta, mu: terms.mu };
    if (cost) this.#requireRoom(cost, costsOf(others));
    return { order: others.length, population: this.#population, cost, phases: {} };
  }

  /**
   * @param {Cost} cost
   * @param {Cost[]} earlier
   */
  #requireRoom(cost, earlier) {
    const { delta, totalEpsilon: most } = this.#limits;
    if (most === Infinity) return;
    const costs = [...earlier, cost];
    const total = totalEpsilon(costs, delta);
    if (total === Infinity && cost.mu === null) {
      throw new Refused(
        `the task of '${this.#population}' has δ = ${cost.delta.toExponential()}, which with its earlier tasks ` +
          `would pass this device's total δ of ${delta.toExponential()}`,
      );
    }
    if (!(total <= most * SLACK)) {
      throw new Refused(
        `the task of '${this.#population}' would bring this device to ε = ${Number(total.toPrecision(4))} ` +
          `at δ = ${delta.toExponential()}, over its total of ${most}`,
      );
    }
    if (costs.length > MOST_TASKS) {
      throw new Refused(`this device has joined ${MOST_TASKS} tasks, which is the most`);
    }
  }

  /**
   * @param {StoredTask} task
   * @param {IDBObjectStore} uploads
   * @param {Invitation} invitation
   * @returns {Promise<Result | undefined>}
   */
  async #check(task, uploads, { terms, phase, round, broadcast }) {
    const last = task.phases[phase];
    if (last?.round === round && last.broadcast === broadcast) {
      const key = [task.population, taskKey(this.#population, terms), phase];
      const result = await resultOfRequest(uploads.get(key));
      if (result) return result;
    }
    if (!terms) return undefined;
    const { separation, max_participations: most } = terms.phases[phase];
    if (round < Math.min(terms.rounds, 1) || round > terms.rounds) {
      throw new Declined(`the task has ${terms.rounds} rounds`);
    }
    if (last && round < last.round + separation) {
      throw new Declined(`it has joined round ${last.round}, and the separation is ${separation}`);
    }
    if (last && last.joined >= most) {
      throw new Declined(`it has joined ${last.joined}, which is the task's most`);
    }
    return undefined;
  }
}

/** @param {IDBObjectStore} store */
async function allTasks(store) {
  /** @type {StoredTask[]} */
  const tasks = await resultOfRequest(store.getAll());
  return tasks.sort((one, other) => one.order - other.order);
}

/** @param {StoredTask[]} tasks */
function costsOf(tasks) {
  return tasks.flatMap(({ cost }) => cost ?? []);
}
