/** A keyholder's public keys, as keyholder.pub has them, and its signature on a task's terms. */

import { DeviceError, messageOf } from "./errors.js";
import { fromHex } from "./hashing.js";

const PUBLIC_KEY = /-----BEGIN PUBLIC KEY-----(.*?)-----END PUBLIC KEY-----/gs;
const ED25519 = /^MCowBQYDK2VwAyEA[A-Za-z0-9+/]{43}=$/; // The header that names the algorithm, and 32 bytes.

/**
 * @param {unknown} pem
 * @returns {Uint8Array<ArrayBuffer>[]} At least one, each as a SubjectPublicKeyInfo.
 */
export function signingKeys(pem) {
  const keys = [...(typeof pem === "string" ? pem : "").matchAll(PUBLIC_KEY)]
    .map(([, body]) => body.replace(/\s/g, ""))
    .filter((body) => ED25519.test(body));
  if (!keys.length) {
    throw new DeviceError("keyholderKeys has no public Ed25519 key; give the text of a keyholder.pub");
  }
  return keys.map((body) => Uint8Array.from(atob(body), (byte) => byte.charCodeAt(0)));
}

/**
 * @param {string} digest
 * @param {unknown} signature In hexadecimal, if it is one.
 * @param {Uint8Array<ArrayBuffer>[]} keys
 */
export async function isSigned(digest, signature, keys) {
  if (typeof signature !== "string" || !/^[0-9a-f]{128}$/i.test(signature)) return false;
  const message = new TextEncoder().encode(`task_builder/terms/1/${digest}`);
  try {
    for (const each of keys) {
      const key = await crypto.subtle.importKey("spki", each, "Ed25519", false, ["verify"]);
      if (await crypto.subtle.verify("Ed25519", key, fromHex(signature), message)) return true;
    }
  } catch (cause) {
    throw new DeviceError(`this browser cannot check an Ed25519 signature: ${messageOf(cause)}`, { cause });
  }
  return false;
}
