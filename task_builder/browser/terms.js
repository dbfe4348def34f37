/** terms.json: what a task's guarantee asks of each device. docs/devices.md describes each field. */

import { readVersioned } from "./manifest.js";

const FORMAT_VERSION = 1;

/**
 * @typedef {object} Bound On the norm of a run of an upload's elements.
 * @property {number} offset
 * @property {number} size
 * @property {number | null} norm Null for an adaptive clip, whose norm is the broadcast's element at `norm_offset`.
 * @property {number | null} [norm_offset]
 */

/**
 * @typedef {object} PhaseTerms
 * @property {string} manifest_sha256
 * @property {number} max_participations
 * @property {number} separation A device that joins round x joins no other before round x + separation.
 * @property {Bound[]} bounds
 */

/**
 * @typedef {object} Terms
 * @property {string} task_id
 * @property {string} population_name
 * @property {number} rounds 0 for a task that only evaluates.
 * @property {number} epsilon
 * @property {number} delta
 * @property {number | null} mu Of the whole task, as one Gaussian mechanism. Null if ε counts on sampling.
 * @property {Record<string, PhaseTerms>} phases
 */

/**
 * @param {Uint8Array} bytes
 * @returns {Terms}
 */
export function readTerms(bytes) {
  return readVersioned(bytes, "terms.json", "a task's", FORMAT_VERSION, (terms) => {
    if (!isSound(terms)) throw new RangeError("a figure is out of range");
  });
}

/**
 * A device counts a task once. One that comes back with other limits is another task.
 * @param {string} population
 * @param {Terms | null} terms
 */
export function taskKey(population, terms) {
  if (!terms) return JSON.stringify(population);
  const limits = Object.keys(terms.phases)
    .sort()
    .map((name) => [name, terms.phases[name].max_participations, terms.phases[name].separation]);
  return JSON.stringify([terms.task_id, terms.rounds, terms.epsilon, terms.delta, terms.mu, limits]);
}

/** @param {number} value */
export function isCount(value) {
  return Number.isInteger(value) && value >= 0 && value < 2 ** 31;
}

/** @param {Terms} terms */
function isSound({ task_id: id, population_name: population, rounds, epsilon, delta, mu, phases }) {
  const bounds = Object.values(phases).flatMap((phase) => [...phase.bounds]);
  const counts = Object.values(phases).flatMap((phase) => [phase.max_participations, phase.separation]);
  const places = bounds.flatMap((bound) => [bound.offset, bound.size, bound.norm_offset ?? 0]);
  return (
    [id, population].every((name) => typeof name === "string") &&
    [rounds, ...counts, ...places].every(isCount) &&
    counts.every(isPositive) &&
    (epsilon === 0 || isPositive(epsilon)) &&
    isPositive(delta) &&
    delta < 1 &&
    (mu === null || isPositive(mu)) &&
    bounds.every(({ norm, norm_offset: at }) => (norm === null ? typeof at === "number" : isPositive(norm)))
  );
}

/** @param {number} value A string such as "1" would pass a comparison alone. */
function isPositive(value) {
  return Number.isFinite(value) && value > 0;
}
