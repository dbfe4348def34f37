/** The program, the broadcast or the examples are at fault, so there is nothing to upload. */
export class DeviceError extends Error {
  name = "DeviceError";
}

/** The task is beyond the device's limits, so the device stays out of it. */
export class Refused extends DeviceError {}

/** @param {unknown} failure Anything that was thrown. */
export function messageOf(failure) {
  return failure instanceof Error ? failure.message : String(failure);
}

/** @param {unknown} value Of an example, for a message. */
export function shown(value) {
  return (typeof value === "string" ? JSON.stringify(value) : String(value)).slice(0, 100);
}
