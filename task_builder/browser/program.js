/** A flatbuffer in LiteRT.js's WebAssembly, called with typed arrays. */

import { DeviceError, messageOf } from "./errors.js";

/** @import { LiteRt, Wasm } from "./litert.js" */

/** @typedef {Record<string, Float32Array | Int32Array>} Tensors Each is flat. */
/** @typedef {ReturnType<Wasm["LiteRtTensorBuffer"]["createManaged"]>} Buffer */

const INT32 = 2; // LiteRT's number for the type. A program's only other one is float32.

export class Program {
  #liteRt;
  #model;
  #compiled;
  #owned;
  /** @type {Map<string, {index: number, inputs: string[], outputs: string[]}>} */
  #signatures = new Map();

  /**
   * @param {LiteRt} liteRt
   * @param {ReturnType<Wasm["loadModel"]>} model
   * @param {Awaited<ReturnType<Wasm["compileModel"]>>} compiled
   * @param {Owned} owned
   */
  constructor(liteRt, model, compiled, owned) {
    this.#liteRt = liteRt;
    this.#model = model;
    this.#compiled = compiled;
    this.#owned = owned;
    for (let index = 0; index < model.getNumSignatures(); index++) {
      const signature = owned.add(model.getSignature(index));
      const [inputs, outputs] = [signature.inputNames(), signature.outputNames()].map((names) =>
        Array.from({ length: owned.add(names).size() }, (_, place) => names.get(place)),
      );
      this.#signatures.set(signature.key(), { index, inputs, outputs });
    }
  }

  /**
   * @param {Uint8Array} flatbuffer
   * @param {LiteRt} liteRt
   */
  static async compile(flatbuffer, liteRt) {
    const { wasm, environment } = liteRt;
    const owned = new Owned();
    try {
      const address = wasm._malloc(flatbuffer.length);
      if (!address) throw new RangeError("there is no memory for it");
      owned.add({ delete: () => wasm._free(address) });
      wasm.HEAPU8.set(flatbuffer, address);
      const model = owned.add(wasm.loadModel(environment, address, flatbuffer.length));
      const options = { cpuOptions: { numThreads: wasm.getThreadCount() }, gpuOptions: {}, webNNOptions: {} };
      const compiled = await wasm.compileModel(environment, model, { ...options, accelerator: "wasm" });
      return new Program(liteRt, model, owned.add(compiled), owned);
    } catch (cause) {
      owned.delete();
      throw new DeviceError(`LiteRT cannot load the program: ${messageOf(cause)}`, { cause });
    }
  }

  /**
   * When a kernel fails, LiteRT.js only logs it, and the outputs hold whatever was in their memory.
   * @param {string} signature
   * @param {Tensors} inputs
   * @returns {Promise<Tensors>}
   */
  async call(signature, inputs) {
    const owned = new Owned();
    try {
      const found = this.#signatures.get(signature);
      if (!found) throw new Error("it has no such call, or was deleted");
      const given = found.inputs.map((name, place) => {
        const type = owned.add(this.#model.getInputTensorType(found.index, place));
        const values = inputs[name];
        if (values?.byteLength !== type.bytes() || values.constructor !== arrayOf(type)) {
          throw new Error(`its input ${name} has another size or type`);
        }
        return this.#write(values, type, owned);
      });
      const made = (await this.#compiled.run(found.index, given)).map((buffer) => owned.add(buffer));
      return Object.fromEntries(found.outputs.map((name, place) => [name, this.#read(made[place], owned)]));
    } catch (cause) {
      throw new DeviceError(`the program's ${signature} failed: ${messageOf(cause)}`, { cause });
    } finally {
      owned.delete();
    }
  }

  /**
   * Finds a failed kernel by a ticket, which the program echoes.
   * @param {string} signature
   * @param {Tensors} inputs
   */
  async callChecked(signature, inputs) {
    // A failed call's echo is old memory, which may well hold a small number or an earlier ticket.
    const ticket = crypto.getRandomValues(new Int32Array(1));
    const outputs = await this.call(signature, { ...inputs, ticket });
    if (outputs.echo[0] !== ticket[0]) {
      throw new DeviceError(
        `the program's ${signature} failed: LiteRT.js logs the cause in the console; ` +
          "look for an id beyond an Embedding's rows",
      );
    }
    return outputs;
  }

  delete() {
    this.#signatures.clear();
    this.#owned.delete();
  }

  /**
   * @param {Float32Array | Int32Array} values
   * @param {ReturnType<Buffer["tensorType"]>} type
   * @param {Owned} owned
   */
  #write(values, type, owned) {
    const { wasm, environment } = this.#liteRt;
    const memory = wasm.LiteRtTensorBufferType.HOST_MEMORY;
    const buffer = owned.add(wasm.LiteRtTensorBuffer.createManaged(environment, memory, type, type.bytes()));
    const address = buffer.lock(wasm.LiteRtTensorBufferLockMode.WRITE);
    wasm.HEAPU8.set(new Uint8Array(values.buffer, values.byteOffset, values.byteLength), address);
    buffer.unlock();
    return buffer;
  }

  /**
   * @param {Buffer} buffer
   * @param {Owned} owned
   */
  #read(buffer, owned) {
    const { wasm } = this.#liteRt;
    const address = buffer.lock(wasm.LiteRtTensorBufferLockMode.READ);
    const bytes = wasm.HEAPU8.slice(address, address + buffer.packedSize());
    buffer.unlock();
    return new (arrayOf(owned.add(buffer.tensorType())))(bytes.buffer);
  }
}

/** Objects in WebAssembly's memory, which the garbage collector cannot free. */
class Owned {
  /** @type {{delete(): void}[]} */
  #objects = [];

  /**
   * @template {{delete(): void}} T
   * @param {T} object
   */
  add(object) {
    this.#objects.push(object);
    return object;
  }

  delete() {
    while (this.#objects.length) this.#objects.pop()?.delete();
  }
}

/** @param {ReturnType<Buffer["tensorType"]>} type */
function arrayOf(type) {
  return type.elementType().value === INT32 ? Int32Array : Float32Array;
}
