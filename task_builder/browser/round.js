/** The three calls of a device program, over one device's examples. */

import { zerosFor } from "./examples.js";
import { yieldToEvents } from "./waiting.js";

/** @import { Column } from "./examples.js" */
/** @import { Manifest } from "./manifest.js" */
/** @import { Program } from "./program.js" */

/**
 * @param {Manifest} manifest
 * @param {Program} program
 * @param {Float32Array} broadcast
 * @param {{columns: Column[], count: number}} examples
 * @param {AbortSignal} [signal] Stops the work between two steps.
 */
export async function playRound(manifest, program, broadcast, { columns, count }, signal) {
  const { batch_size: size, epochs, max_batches: cap, draws_size: drawsSize } = manifest;
  const batches = Math.ceil(count / size);
  let { next_state: state } = await program.callChecked("begin", { broadcast });
  for (let step = 0; step < Math.min(epochs * batches, cap ?? Infinity); step++) {
    await yieldToEvents();
    signal?.throwIfAborted();
    const start = (step % batches) * size;
    ({ next_state: state } = await program.callChecked("step", {
      ...Object.fromEntries(columns.map((column) => [column.feature.input, padded(column, start, size)])),
      state,
      count: Int32Array.of(Math.min(size, count - start)),
      draws: uniformDraws(drawsSize),
    }));
  }
  const { upload } = await program.callChecked("finish", { broadcast, state });
  return /** @type {Float32Array} */ (upload);
}

/**
 * @param {Column} column
 * @param {number} start
 * @param {number} size
 */
function padded({ feature, values, rowSize }, start, size) {
  const batch = zerosFor(feature, size * rowSize);
  batch.set(values.subarray(start * rowSize, (start + size) * rowSize));
  return batch;
}

/**
 * Numbers in [0, 1). Each has 24 bits, because more could round up to 1 in float32.
 * @param {number} size
 */
function uniformDraws(size) {
  return new Float32Array(size).map(() => Math.floor(Math.random() * 2 ** 24) / 2 ** 24);
}
