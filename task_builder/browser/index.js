/** The browser's device client. docs/browser.md describes it. */

export { DeviceClient } from "./client.js";
export { prepare } from "./columns.js";
export { Device } from "./device.js";
export { DeviceError } from "./errors.js";
export { joinTask } from "./joining.js";

/** @typedef {import("./device.js").DeviceOptions} DeviceOptions */
/** @typedef {import("./events.js").DeviceEvent} DeviceEvent */
/** @typedef {import("./examples.js").Example} Example */
/** @typedef {import("./examples.js").Examples} Examples */
/** @typedef {import("./joining.js").JoinOptions} JoinOptions */
/** @typedef {import("./limits.js").Limits} Limits */
/** @typedef {import("./limits.js").Spending} Spending */
/** @typedef {import("./models.js").Prediction} Prediction */
