import { DeviceError } from "./errors.js";

/**
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @returns {Promise<string>} In hexadecimal.
 */
export async function sha256(bytes) {
  if (!isSecureContext) {
    throw new DeviceError("only a page from https or localhost can check the program's hash");
  }
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
