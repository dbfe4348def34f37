/** The browser's device client. docs/browser.md describes it. */

export { DeviceClient } from "./client.js";
export { prepare } from "./columns.js";
export { DeviceError } from "./errors.js";
export { joinTask } from "./joining.js";
