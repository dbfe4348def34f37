/** Where LiteRT.js's WebAssembly is, for a page with no bundler. package.json gives a bundler another file. */

/**
 * @param {string} build
 * @returns {import("./litert.js").WasmFiles}
 */
export function defaultWasmFiles(build) {
  let core;
  try {
    core = import.meta.resolve("@litertjs/core");
  } catch {
    core = import.meta.url.replace(/[^/]*$/, "../@litertjs/core/dist/"); // No import map: as in node_modules.
  }
  const stem = new URL(`../wasm/${build}`, core).href;
  return { script: `${stem}.js`, binary: `${stem}.wasm` };
}
