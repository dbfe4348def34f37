/** Takes the place of wasm_files.js in a bundler, which copies each file that is named in this very form. */

/**
 * @param {string} build
 * @returns {import("./litert.js").WasmFiles}
 */
export function defaultWasmFiles(build) {
  if (build === "litert_wasm_internal") {
    return {
      script: served(new URL("@litertjs/core/wasm/litert_wasm_internal.js", import.meta.url)),
      binary: served(new URL("@litertjs/core/wasm/litert_wasm_internal.wasm", import.meta.url)),
    };
  }
  return {
    script: served(new URL("@litertjs/core/wasm/litert_wasm_compat_internal.js", import.meta.url)),
    binary: served(new URL("@litertjs/core/wasm/litert_wasm_compat_internal.wasm", import.meta.url)),
  };
}

/**
 * Vite's development server takes the other package's name for a folder in this one. It is a neighbour.
 * @param {URL} url
 */
function served(url) {
  return url.href.replace("/node_modules/task_builder/@litertjs/", "/node_modules/@litertjs/");
}
