/** Runs a device program on arrays of examples. */

import { DeviceError, messageOf } from "./errors.js";
import { readBroadcast, readExamples } from "./examples.js";
import { requireProgram } from "./hashing.js";
import { liteRtOnPage } from "./litert_on_page.js";
import { MASKED, readManifest } from "./manifest.js";
import { Program } from "./program.js";
import { playRound } from "./round.js";

/** @import { Examples } from "./examples.js" */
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
   * @param {{wasmUrl?: string | URL}} [options]
   * @throws {DeviceError} They cannot be used.
   */
  static async load(folder, options) {
    const base = String(folder).replace(/\/$/, "");
    const [listing, flatbuffer] = await Promise.all(
      ["program.json", "program.tflite"].map((name) => download(`${base}/${name}`)),
    );
    return DeviceClient.fromBytes(listing, flatbuffer, options);
  }

  /**
   * @param {Uint8Array<ArrayBuffer>} listing The contents of program.json.
   * @param {Uint8Array<ArrayBuffer>} flatbuffer The contents of program.tflite.
   * @param {{wasmUrl?: string | URL}} [options]
   * @throws {DeviceError} They cannot be used.
   */
  static async fromBytes(listing, flatbuffer, { wasmUrl } = {}) {
    const manifest = readManifest(listing);
    if (manifest.upload_encoding === MASKED) {
      throw new DeviceError(
        "this task uses secure aggregation, so it needs a Device or joinTask, which mask",
      );
    }
    await requireProgram(manifest, flatbuffer);
    return new DeviceClient(manifest, await Program.compile(flatbuffer, await liteRtOnPage(wasmUrl)));
  }

  /**
   * @param {ArrayLike<number>} broadcast The server's flat float32 vector for this round.
   * @param {Examples} examples
   * @param {{signal?: AbortSignal}} [options] The signal stops the work between two steps.
   * @returns {Promise<Float32Array>} The upload, which is already screened and clipped.
   * @throws {DeviceError} A value has the wrong shape or is out of range, or a kernel failed.
   */
  async run(broadcast, examples, { signal } = {}) {
    const vector = readBroadcast(this.manifest, broadcast);
    return playRound(this.manifest, this.#program, vector, readExamples(this.manifest, examples), signal);
  }

  /** Frees the program, which the garbage collector cannot. */
  delete() {
    this.#program.delete();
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
