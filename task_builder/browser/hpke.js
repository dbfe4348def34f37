/** Loads `@hpke/core`, for a page with no bundler. package.json gives a bundler another file. */

// The package imports `@hpke/common` by name, which takes an import map. This copy imports it by its path.
const COPY = "./dist/hpke/core/esm/mod.js";

/** @returns {Promise<typeof import("@hpke/core")>} */
export function importHpke() {
  return import("@hpke/core").catch(() => import(COPY));
}
