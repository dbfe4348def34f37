/** The page's choice of LiteRT.js. No worker imports this file. */

import { fromHex } from "./hashing.js";
import { startLiteRt } from "./litert.js";
import { defaultWasmFiles } from "./wasm_files.js";

/** @import { LiteRt, WasmFiles } from "./litert.js" */

// A module of one function: unreachable, i8x16.relaxed_swizzle, drop.
const RELAXED_SIMD = "0061736d01000000 010401600000 03020100 0a09010700 00 fd8002 1a 0b";

/**
 * @param {string | URL} [wasmUrl] Of the wasm folder of `@litertjs/core`.
 * @returns {WasmFiles} The build that this browser can run.
 */
export function wasmFiles(wasmUrl) {
  const probe = fromHex(RELAXED_SIMD);
  const build = WebAssembly.validate(probe) ? "litert_wasm_internal" : "litert_wasm_compat_internal";
  if (wasmUrl === undefined) return defaultWasmFiles(build);
  const stem = new URL(String(wasmUrl).replace(/\/?$/, `/${build}`), location.href).href;
  return { script: `${stem}.js`, binary: `${stem}.wasm` };
}

/**
 * The one that the app has loaded with loadLiteRt, if there is one.
 * @param {string | URL} [wasmUrl]
 * @returns {Promise<LiteRt>}
 */
export async function liteRtOnPage(wasmUrl) {
  const core = wasmUrl ? null : await import("@litertjs/core").catch(() => null);
  const loaded = await core?.getGlobalLiteRtPromise()?.catch(() => null);
  if (!loaded) return startLiteRt(wasmFiles(wasmUrl));
  return { wasm: loaded.liteRtWasm, environment: loaded.getDefaultEnvironment().liteRtEnvironment };
}
