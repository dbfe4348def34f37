/** A flatbuffer in LiteRT.js, called with typed arrays. */

import { getGlobalLiteRtPromise, loadLiteRt, Tensor } from "@litertjs/core";

import { DeviceError, messageOf } from "./errors.js";

/** @import { CompiledModel, TypedArray } from "@litertjs/core" */

export class Program {
  #model;

  /** @param {CompiledModel} model */
  constructor(model) {
    this.#model = model;
  }

  /** @param {Uint8Array} flatbuffer */
  static async compile(flatbuffer) {
    const liteRt = await startLiteRt();
    try {
      return new Program(await liteRt.loadAndCompile(flatbuffer, { accelerator: "wasm" }));
    } catch (cause) {
      throw new DeviceError(`LiteRT cannot load the program: ${messageOf(cause)}`, { cause });
    }
  }

  /**
   * When a kernel fails, LiteRT.js only logs it, and the outputs hold whatever was in their memory.
   * @param {string} signature
   * @param {Record<string, TypedArray>} inputs Each is flat.
   * @returns {Promise<Record<string, TypedArray>>}
   */
  async call(signature, inputs) {
    /** @type {Record<string, Tensor>} */
    const given = {};
    /** @type {Record<string, Tensor>} */
    let outputs = {};
    try {
      const runner = this.#model.signatures[signature];
      for (const { name, shape } of runner.getInputDetails()) given[name] = new Tensor(inputs[name], shape);
      outputs = await runner.run(given);
      return Object.fromEntries(Object.entries(outputs).map(([name, each]) => [name, each.toTypedArray()]));
    } catch (cause) {
      throw new DeviceError(`the program's ${signature} failed: ${messageOf(cause)}`, { cause });
    } finally {
      for (const tensor of [...Object.values(given), ...Object.values(outputs)]) tensor.delete();
    }
  }

  delete() {
    this.#model.delete();
  }
}

/** A page has one LiteRT.js, which the app may have loaded already. */
async function startLiteRt() {
  try {
    return await (getGlobalLiteRtPromise() ??
      loadLiteRt(new URL("../wasm/", import.meta.resolve("@litertjs/core")).href));
  } catch (cause) {
    throw new DeviceError(
      "cannot load LiteRT.js's WebAssembly; serve the wasm folder of @litertjs/core beside its dist folder, " +
        "or first call its loadLiteRt with the folder's URL",
      { cause },
    );
  }
}
