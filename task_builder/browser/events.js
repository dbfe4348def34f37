/** What a device tells its app. docs/browser.md describes each event. */

/**
 * @typedef {object} Problem
 * @property {string} reason It may quote an example.
 * @property {number} misfits The examples that are left out.
 * @property {number} usable
 * @property {boolean} sendsZeros
 */

/**
 * @typedef {{type: "joined", phases: string[]}
 *   | {type: "waiting" | "retrying", seconds: number, reason: string}
 *   | {type: "working", phase: string, round: number}
 *   | ({type: "problem", phase: string} & Problem)
 *   | {type: "result", phase: string, round: number, taken: boolean}
 *   | {type: "declined", phase: string, round: number, reason: string}
 *   | {type: "refused", reason: string}
 *   | {type: "failed", during: "training" | "model", reason: string}
 *   | {type: "model", round: number}
 *   | {type: "done"}} DeviceEvent
 */

/** @typedef {(event: DeviceEvent) => void} Listener */

/**
 * Examples may decide whether a listener fails, so that must not end the device's part.
 * @param {Listener} [listener]
 * @returns {Listener}
 */
export function guarded(listener) {
  return async (event) => {
    if (event.type === "problem") console.warn(`task_builder: in ${event.phase}, ${event.reason}`);
    if (event.type === "failed" || event.type === "refused") console.warn(`task_builder: ${event.reason}`);
    try {
      await listener?.(event);
    } catch (failure) {
      console.error("task_builder: onEvent has failed", failure);
    }
  };
}
