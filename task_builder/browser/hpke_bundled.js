/** Takes the place of hpke.js in a bundler. Only an app that joins a task with secure aggregation fetches it. */

export function importHpke() {
  return import("@hpke/core");
}
