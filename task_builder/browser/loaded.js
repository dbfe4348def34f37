/** The compiled programs of one thread. */

import { bytesOf, requireProgram } from "./hashing.js";
import { Program } from "./program.js";

/** @import { LiteRt } from "./litert.js" */

/**
 * @typedef {object} ProgramFiles Blobs reach a worker without a copy, so every call to it can name them.
 * @property {string} address Of the manifest, which holds the program's hash.
 * @property {Blob} manifest
 * @property {Blob} program
 */

/**
 * Keeps the latest program for each use, and frees the one before it.
 * @template {{program_sha256: string}} M
 */
export class LoadedPrograms {
  #liteRt;
  #readManifest;
  /** @type {Map<string, {address: string, manifest: M, program: Program}>} */
  #byUse = new Map();

  /**
   * @param {() => Promise<LiteRt>} liteRt
   * @param {(bytes: Uint8Array) => M} readManifest
   */
  constructor(liteRt, readManifest) {
    this.#liteRt = liteRt;
    this.#readManifest = readManifest;
  }

  /**
   * @param {string} use
   * @param {ProgramFiles} files
   */
  async get(use, files) {
    const earlier = this.#byUse.get(use);
    if (earlier?.address === files.address) return earlier;
    const manifest = this.#readManifest(await bytesOf(files.manifest));
    const flatbuffer = await bytesOf(files.program);
    await requireProgram(manifest, flatbuffer);
    const program = await Program.compile(flatbuffer, await this.#liteRt());
    const loaded = { address: files.address, manifest, program };
    earlier?.program.delete();
    this.#byUse.set(use, loaded);
    return loaded;
  }

  delete() {
    for (const { program } of this.#byUse.values()) program.delete();
    this.#byUse.clear();
  }
}
