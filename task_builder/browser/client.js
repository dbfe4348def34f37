/** Runs a device program on arrays of examples. */

import { DeviceError, messageOf } from "./errors.js";
import { readBroadcast, readExamples } from "./examples.js";
import { sha256 } from "./hashing.js";
import { readManifest } from "./manifest.js";
import { Program } from "./program.js";

/** @import { TypedArray } from "@litertjs/core" */
/** @import { Column, Examples } from "./examples.js" */
/** @import { Manifest } from "./manifest.js" */

/**
 * One device's part in a round of training or evaluation.
 *
 *     const client = await DeviceClient.load("/my_task/litert/training");
 *     const upload = await client.run(broadcast, { x, y });
 *     client.delete();
 */
export class DeviceClient {
  #program;

  /**
   * @private
   * @param {Manifest} manifest
   * @param {Program} program
   */
  constructor(manifest, program) {
    /** @readonly The fields of program.json. */
    this.manifest = manifest;
    this.#program = program;
  }

  /**
   * @param {string | URL} folder The URL of a folder that holds program.json and program.tflite.
   * @throws {DeviceError} They cannot be used.
   */
  static async load(folder) {
    const base = String(folder).replace(/\/$/, "");
    const [listing, flatbuffer] = await Promise.all(
      ["program.json", "program.tflite"].map((name) => download(`${base}/${name}`)),
    );
    return DeviceClient.fromBytes(listing, flatbuffer);
  }

  /**
   * @param {Uint8Array<ArrayBuffer>} listing The contents of program.json.
   * @param {Uint8Array<ArrayBuffer>} flatbuffer The contents of program.tflite.
   * @throws {DeviceError} They cannot be used.
   */
  static async fromBytes(listing, flatbuffer) {
    const manifest = readManifest(listing);
    if ((await sha256(flatbuffer)) !== manifest.program_sha256) {
      throw new DeviceError(
        "program.tflite is not the program that program.json describes; fetch both again",
      );
    }
    return new DeviceClient(manifest, await Program.compile(flatbuffer));
  }

  /**
   * @param {ArrayLike<number>} broadcast The server's flat float32 vector for this round.
   * @param {Examples} examples
   * @param {{signal?: AbortSignal}} [options] The signal stops the work between two steps.
   * @returns {Promise<Float32Array>} The upload, which is already screened and clipped.
   * @throws {DeviceError} A value has the wrong shape or is out of range, or a kernel failed.
   */
  async run(broadcast, examples, { signal } = {}) {
    const { batch_size: size, epochs, max_batches: cap, draws_size: drawsSize } = this.manifest;
    const vector = readBroadcast(this.manifest, broadcast);
    const { columns, count } = readExamples(this.manifest, examples);
    const batches = Math.ceil(count / size);
    let { next_state: state } = await this.#checked("begin", { broadcast: vector });
    for (let step = 0; step < Math.min(epochs * batches, cap ?? Infinity); step++) {
      await letThePageRun();
      signal?.throwIfAborted();
      const start = (step % batches) * size;
      ({ next_state: state } = await this.#checked("step", {
        ...Object.fromEntries(columns.map((column) => [column.feature.input, padded(column, start, size)])),
        state,
        count: Int32Array.of(Math.min(size, count - start)),
        draws: uniformDraws(drawsSize),
      }));
    }
    const { upload } = await this.#checked("finish", { broadcast: vector, state });
    return /** @type {Float32Array} */ (upload);
  }

  /** Frees the program, which the garbage collector cannot. */
  delete() {
    this.#program.delete();
  }

  /**
   * @param {string} signature
   * @param {Record<string, TypedArray>} inputs
   */
  async #checked(signature, inputs) {
    // A failed call's echo is old memory, which may well hold a small number or an earlier ticket.
    const ticket = crypto.getRandomValues(new Int32Array(1));
    const outputs = await this.#program.call(signature, { ...inputs, ticket });
    if (outputs.echo[0] !== ticket[0]) {
      throw new DeviceError(
        `the program's ${signature} failed: LiteRT.js logs the cause in the console; ` +
          "look for an id beyond an Embedding's rows",
      );
    }
    return outputs;
  }
}

/** @param {string} url */
async function download(url) {
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    throw new DeviceError(`cannot read ${url}: ${messageOf(cause)}`, { cause });
  }
}

/**
 * @param {Column} column
 * @param {number} start
 * @param {number} size
 */
function padded({ feature, values, rowSize }, start, size) {
  const batch = new (feature.dtype === "int32" ? Int32Array : Float32Array)(size * rowSize);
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

/** Uses a message, because a timer in a hidden tab waits a second or more. */
function letThePageRun() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  }).finally(() => port1.close());
}
