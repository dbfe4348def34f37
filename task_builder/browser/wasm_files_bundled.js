/** Takes the place of wasm_files.js in a bundler, which copies each file that is named in this very form. */

/**
 * @param {string} build
 * @returns {import("./litert.js").WasmFiles}
 */
export function defaultWasmFiles(build) {
  if (build === "litert_wasm_internal") {
    return {
      script: new URL("@litertjs/core/wasm/litert_wasm_internal.js", import.meta.url).href,
      binary: new URL("@litertjs/core/wasm/litert_wasm_internal.wasm", import.meta.url).href,
    };
  }
  return {
    script: new URL("@litertjs/core/wasm/litert_wasm_compat_internal.js", import.meta.url).href,
    binary: new URL("@litertjs/core/wasm/litert_wasm_compat_internal.wasm", import.meta.url).href,
  };
}
