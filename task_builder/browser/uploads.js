/** What happens to an upload between the program and the record. */

/** @import { Bound } from "./terms.js" */

/**
 * @typedef {Uint8Array<ArrayBuffer>} Result The JSON of a request's `result`, as it is stored and sent. As text, a
 *   large one would hold up the page's thread.
 */

/**
 * @typedef {object} Mask For one result.
 * @property {Uint8Array<ArrayBuffer>} seed
 * @property {Uint8Array} sealed The seed, for the keyholder.
 * @property {Bound[]} runs
 */

const MARGIN = 2 ** -20; // For rounding to float32.

/**
 * Whatever the program gave. A run that is not finite, and all that no bound covers, is zeros.
 * @param {Float32Array} upload
 * @param {Bound[]} bounds
 * @param {Float32Array} broadcast
 */
export function bounded(upload, bounds, broadcast) {
  const result = new Float32Array(upload.length);
  for (const bound of bounds) {
    const run = upload.subarray(bound.offset, bound.offset + bound.size);
    const limit = bound.norm ?? broadcast[bound.norm_offset ?? -1];
    const norm = Math.sqrt(run.reduce((sum, value) => sum + value * value, 0));
    if (Number.isFinite(norm) && limit > 0 && limit < Infinity) {
      const scale = norm <= limit ? 1 : (limit / norm) * (1 - MARGIN);
      run.forEach((value, place) => (result[bound.offset + place] = value * scale));
    }
  }
  return result;
}

/**
 * Every upload goes through here, zeros too.
 * @param {Float32Array} upload Bounded already.
 * @param {Mask | null} mask
 * @returns {Promise<Result>}
 */
export async function resultOf(upload, mask) {
  const result = mask
    ? { upload: base64(await masked(upload, mask)), seed: base64(mask.sealed) }
    : { upload: base64(upload) };
  return new TextEncoder().encode(JSON.stringify(result));
}

/**
 * The upload in whole steps, plus the seed's stream. Rounding towards zero cannot make a norm grow.
 * @param {Float32Array} upload
 * @param {Mask} mask
 */
async function masked(upload, { seed, runs }) {
  const key = await crypto.subtle.importKey("raw", seed, "AES-CTR", false, ["encrypt"]);
  // A seed keys one stream, ever, so the counter may start at zero.
  const cipher = { name: "AES-CTR", counter: new Uint8Array(16), length: 64 };
  const words = new Uint32Array(await crypto.subtle.encrypt(cipher, key, new Uint8Array(upload.byteLength)));
  for (const { offset, size, step } of runs) {
    for (let place = offset; place < offset + size; place++) {
      words[place] += Math.trunc(upload[place] / Number(step)); // The array keeps it modulo 2³².
    }
  }
  return words;
}

/** @param {ArrayBufferView} values */
function base64({ buffer, byteOffset, byteLength }) {
  const bytes = new Uint8Array(buffer, byteOffset, byteLength);
  const chunk = 8192; // A call takes only so many arguments.
  let text = "";
  for (let start = 0; start < bytes.length; start += chunk) {
    text += String.fromCharCode(...bytes.subarray(start, start + chunk));
  }
  return btoa(text);
}
