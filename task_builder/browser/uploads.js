/** What happens to an upload between the program and the record. */

/** @import { Bound } from "./terms.js" */

/**
 * @typedef {Uint8Array<ArrayBuffer>} Result The JSON of a request's `result`, as it is stored and sent. As text, a
 *   large one would hold up the page's thread.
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
 * @returns {Promise<Result>}
 */
export async function resultOf(upload) {
  const result = { upload: base64(new Uint8Array(upload.buffer, upload.byteOffset, upload.byteLength)) };
  return new TextEncoder().encode(JSON.stringify(result));
}

/** @param {Uint8Array} bytes */
function base64(bytes) {
  const chunk = 8192; // A call takes only so many arguments.
  let text = "";
  for (let start = 0; start < bytes.length; start += chunk) {
    text += String.fromCharCode(...bytes.subarray(start, start + chunk));
  }
  return btoa(text);
}
