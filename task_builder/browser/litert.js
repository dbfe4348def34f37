/**
 * Starts LiteRT.js's WebAssembly, on a page or in a worker.
 *
 * Its own loadLiteRt will not do in a worker: it needs importScripts, which a module worker lacks, and a bare
 * import, which no import map resolves there. It also asks for a GPU. So the version is pinned exactly.
 */

import { DeviceError, messageOf } from "./errors.js";

/** @typedef {{script: string, binary: string}} WasmFiles Their URLs. */
/** @typedef {import("@litertjs/core").LiteRt["liteRtWasm"]} Wasm */
/** @typedef {{wasm: Wasm, environment: ReturnType<Wasm["LiteRtEnvironment"]["create"]>}} LiteRt */

/** @type {Promise<LiteRt> | undefined} A thread has one. */
let started;

/** @param {WasmFiles} files */
export function startLiteRt(files) {
  started ??= start(files).catch((cause) => {
    started = undefined;
    throw new DeviceError(
      `cannot load LiteRT.js's WebAssembly from ${files.binary}; serve the wasm folder of @litertjs/core, ` +
        `and give its URL as wasmUrl: ${messageOf(cause)}`,
      { cause },
    );
  });
  return started;
}

/** @param {WasmFiles} files */
async function start({ script, binary }) {
  const factory = await (globalThis.document ? loadOnPage(script) : loadInWorker(script));
  /** @type {Wasm} */
  const wasm = await factory({ locateFile: () => binary });
  wasm.setupLogging();
  return { wasm, environment: wasm.LiteRtEnvironment.create(null) };
}

/** @param {string} src */
async function loadOnPage(src) {
  await new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`${src} does not load`));
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
  return Reflect.get(globalThis, "ModuleFactory");
}

/**
 * The script is no ES module, but it hands its function to CommonJS's names if it finds them.
 * @param {string} url
 */
async function loadInWorker(url) {
  /** @type {{exports: any}} */
  const holder = { exports: {} };
  Object.assign(globalThis, { module: holder, exports: holder.exports });
  await import(/* @vite-ignore */ /* webpackIgnore: true */ url);
  return holder.exports;
}
