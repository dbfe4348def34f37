/** All of a round that touches examples. A Device runs it in its worker, and joinTask on the page. */

import { messageOf } from "./errors.js";
import { LoadedPrograms } from "./loaded.js";
import { readManifest } from "./manifest.js";
import { playRound } from "./round.js";
import { shuffled } from "./rows.js";
import { bounded, resultOf } from "./uploads.js";

/** @import { Problem } from "./events.js" */
/** @import { LiteRt } from "./litert.js" */
/** @import { ProgramFiles } from "./loaded.js" */
/** @import { Manifest } from "./manifest.js" */
/** @import { Usable } from "./rows.js" */
/** @import { Bound } from "./terms.js" */
/** @import { Mask } from "./uploads.js" */

/** @typedef {{phase: string, files: ProgramFiles}} Phase */
/** @typedef {Phase & {broadcast: Blob, bounds: Bound[] | null, mask: Mask | null}} Round No bounds without a guarantee. */

export class Trainer {
  #programs;
  #examples;
  #alwaysShuffles;

  /**
   * @param {() => Promise<LiteRt>} liteRt
   * @param {(manifest: Manifest) => Promise<Usable>} examples Gives the current ones.
   * @param {{alwaysShuffles: boolean}} options Otherwise, only if max_batches would not reach every example.
   */
  constructor(liteRt, examples, { alwaysShuffles }) {
    this.#programs = new LoadedPrograms(liteRt, readManifest);
    this.#examples = examples;
    this.#alwaysShuffles = alwaysShuffles;
  }

  /** @param {Phase} work */
  async prepare({ phase, files }) {
    await this.#programs.get(phase, files);
  }

  /**
   * Returns what is wrong with the examples, if anything.
   * @param {Phase} work
   * @param {AbortSignal} signal
   */
  async check({ phase, files }, signal) {
    const { manifest } = await this.#programs.get(phase, files);
    return this.#withExamples(manifest, signal, async () => {});
  }

  /**
   * @param {Round} work
   * @param {AbortSignal} signal
   */
  async play({ phase, files, broadcast: blob, bounds, mask }, signal) {
    const broadcast = new Float32Array(await blob.arrayBuffer());
    const { manifest, program } = await this.#programs.get(phase, files);
    /** @type {Float32Array} */
    let upload = new Float32Array(manifest.upload.size);
    const problem = await this.#withExamples(manifest, signal, async (usable) => {
      const isCut = usable.count > (manifest.max_batches ?? Infinity) * manifest.batch_size;
      const examples = isCut || this.#alwaysShuffles ? shuffled(usable) : usable;
      const made = await playRound(manifest, program, broadcast, examples, signal);
      if (!(made instanceof Float32Array) || made.length !== upload.length) {
        throw new Error("the program's upload is not what program.json describes");
      }
      upload = bounds ? bounded(made, bounds, broadcast) : made;
    });
    return { result: await resultOf(upload, mask), problem };
  }

  delete() {
    this.#programs.delete();
  }

  /**
   * Keeps from the server any failure that the examples may have caused.
   * @param {Manifest} manifest
   * @param {AbortSignal} signal
   * @param {(usable: Usable) => Promise<void>} work
   * @returns {Promise<Problem | null>}
   */
  async #withExamples(manifest, signal, work) {
    const found = { misfits: 0, usable: 0, sendsZeros: false };
    const reasons = [];
    try {
      const examples = await this.#examples(manifest);
      const { count, faults } = examples;
      Object.assign(found, { misfits: faults.length, usable: count });
      if (faults.length)
        reasons.push(`this device leaves out ${faults.length} of its examples: ${faults[0]}`);
      const least = Math.max(manifest.min_example_count, 1);
      if (count < least) throw new Error(`it has ${count} examples, and the task needs ${least}`);
      await work(examples);
    } catch (failure) {
      signal.throwIfAborted();
      found.sendsZeros = true;
      reasons.push(`this device sends zeros: ${messageOf(failure)}`);
    }
    return reasons.length ? { ...found, reason: reasons.join("; ") } : null;
  }
}
