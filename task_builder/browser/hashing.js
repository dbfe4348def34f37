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

/** @param {string} text */
export function fromHex(text) {
  return Uint8Array.from(text.match(/\w\w/g) ?? [], (byte) => parseInt(byte, 16));
}

/** @param {Blob} blob */
export async function blobSha256(blob) {
  return sha256(await bytesOf(blob));
}

/** @param {Blob} blob */
export async function bytesOf(blob) {
  return new Uint8Array(await blob.arrayBuffer());
}

/**
 * @param {{program_sha256: string}} manifest
 * @param {Uint8Array<ArrayBuffer>} flatbuffer
 */
export async function requireProgram(manifest, flatbuffer) {
  if ((await sha256(flatbuffer)) !== manifest.program_sha256) {
    throw new DeviceError("program.tflite is not the program that program.json describes; fetch both again");
  }
}
