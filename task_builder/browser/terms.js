/** terms.json: what a task's guarantee asks of each device. runtime/device/README.md describes each field. */

import { sha256 } from "./hashing.js";
import { readVersioned } from "./manifest.js";

const FORMAT_VERSION = 1;
const LEAST_NORM = 1e-13; // The margin for rounding to float32 would not cover a subnormal number.
const MOST = 1e60;

/**
 * @typedef {object} Bound On the norm of a run of an upload's elements.
 * @property {number} offset
 * @property {number} size
 * @property {number | null} norm Null for an adaptive clip, whose norm is the broadcast's element at `norm_offset`.
 * @property {number | null} [norm_offset]
 * @property {number | null} [step] With secure aggregation, the run is sent in whole steps.
 * @property {number | null} [stddev] Of each party's noise.
 * @property {boolean} [is_correlated]
 * @property {number | null} [longest_sum]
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
 * @property {{keyholder_key: string} | null} [secure_aggregation] The key is X25519, in hexadecimal.
 * @property {string} digest The SHA-256 of the file that they were read from.
 */

/**
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @returns {Promise<Terms>}
 */
export async function readTerms(bytes) {
  const fields = readVersioned(bytes, "terms.json", "a task's", FORMAT_VERSION, (terms) => {
    if (!isSound(terms)) throw new RangeError("a figure is out of range");
  });
  return { ...fields, digest: await sha256(bytes) };
}

/**
 * A device counts a task once. One that comes back with other limits is another task.
 * @param {string} population
 * @param {Terms | null} terms
 */
export function taskKey(population, terms) {
  if (!terms) return JSON.stringify(population);
  if (terms.secure_aggregation) return terms.digest; // As its keyholder does.
  const limits = Object.keys(terms.phases)
    .sort()
    .map((name) => {
      const { max_participations: most, separation, bounds } = terms.phases[name];
      return [name, most, separation, bounds.map(({ norm }) => norm)];
    });
  return JSON.stringify([terms.task_id, terms.rounds, terms.epsilon, terms.delta, terms.mu, limits]);
}

/** @param {number} value */
export function isCount(value) {
  return Number.isInteger(value) && value >= 0 && value < 2 ** 31;
}

/** @param {Terms} terms */
function isSound(terms) {
  const { task_id: id, population_name: population, rounds, epsilon, delta, mu } = terms;
  const [phases, secure] = [Object.values(terms.phases), terms.secure_aggregation ?? null];
  const bounds = phases.flatMap((phase) => [...phase.bounds]);
  const counts = phases.flatMap((phase) => [phase.max_participations, phase.separation]);
  const places = bounds.flatMap((bound) => [bound.offset, bound.size, bound.norm_offset ?? 0]);
  const figures = bounds.flatMap((bound) => [bound.step, bound.stddev, bound.longest_sum]);
  return (
    [id, population].every((name) => typeof name === "string") &&
    [rounds, ...counts, ...places].every(isCount) &&
    counts.every(Boolean) &&
    isWithin(epsilon, 0) &&
    isWithin(delta, Number.MIN_VALUE) &&
    delta < 1 &&
    (mu === null || isWithin(mu, 1 / MOST)) &&
    figures.every((figure = null) => figure === null || isWithin(figure, 1 / MOST)) &&
    bounds.every(({ is_correlated: isCorrelated = false }) => typeof isCorrelated === "boolean") &&
    bounds.every(({ norm, norm_offset: at }) =>
      norm === null ? typeof at === "number" : isWithin(norm, LEAST_NORM),
    ) &&
    (secure === null || (isKey(secure.keyholder_key) && phases.every(canBeMasked)))
  );
}

/**
 * @param {unknown} figure A string such as "1" would pass a comparison alone.
 * @param {number} least
 */
function isWithin(figure, least) {
  return typeof figure === "number" && least <= figure && figure <= MOST;
}

/** @param {unknown} key */
function isKey(key) {
  return typeof key === "string" && /^[0-9a-f]{64}$/i.test(key);
}

/**
 * Its runs must follow one another from the start.
 * @param {PhaseTerms} phase
 */
function canBeMasked({ bounds }) {
  const starts = [0, ...bounds.map(({ offset, size }) => offset + size)];
  return (
    bounds.length > 0 && bounds.every((bound, index) => bound.offset === starts[index] && fitsInSteps(bound))
  );
}

/**
 * Whether its step is a power of two, of which its norm has fewer than int32 holds.
 * @param {Bound} bound
 */
function fitsInSteps({ norm, step }) {
  return Boolean(norm && step && step === 2 ** Math.round(Math.log2(step)) && norm / step < 2 ** 31);
}
