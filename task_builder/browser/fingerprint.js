/**
 * FarmHash's Fingerprint64, by which Keras gives an unknown token its bucket.
 *
 * Sums and products keep the low 64 bits right, so a value is cut to size only before it is shifted.
 */

const [K0, K1, K2] = [0xc3a5c85c97cb3127n, 0xb492b66fbe98f273n, 0x9ae16a3b2f90404fn];

/** @param {Uint8Array} bytes */
export function fingerprint(bytes) {
  const data = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  return cut((bytes.length <= 16 ? ofShort : bytes.length <= 64 ? ofMedium : ofLong)(data));
}

/** @type {(value: bigint) => bigint} */
const cut = (value) => BigInt.asUintN(64, value);

/** @type {(value: bigint, bits: bigint) => bigint} */
const rotated = (value, bits) => (cut(value) >> bits) | (cut(value) << (64n - bits));

/** @type {(value: bigint) => bigint} */
const folded = (value) => cut(value) ^ (cut(value) >> 47n);

/** @type {(first: bigint, second: bigint, factor: bigint) => bigint} */
const joined = (first, second, factor) =>
  folded((second ^ folded((first ^ second) * factor)) * factor) * factor;

/**
 * A negative place counts from the end.
 * @type {(data: DataView, places: number[]) => bigint[]}
 */
const wordsAt = (data, places) =>
  places.map((place) => data.getBigUint64(place < 0 ? data.byteLength + place : place, true));

/** @param {DataView} data */
function ofShort(data) {
  const length = data.byteLength;
  const size = BigInt(length);
  const factor = K2 + 2n * size;
  if (length >= 8) {
    const [first, tail] = wordsAt(data, [0, -8]);
    const head = first + K2;
    return joined(rotated(tail, 37n) * factor + head, (rotated(head, 25n) + tail) * factor, factor);
  }
  if (length >= 4) {
    const [head, tail] = [0, length - 4].map((place) => BigInt(data.getUint32(place, true)));
    return joined(size + (head << 3n), tail, factor);
  }
  if (!length) return K2;
  const [head, middle, tail] = [0, length >> 1, length - 1].map((place) => BigInt(data.getUint8(place)));
  return folded(((head + (middle << 8n)) * K2) ^ ((size + (tail << 2n)) * K0)) * K2;
}

/** @param {DataView} data */
function ofMedium(data) {
  const factor = K2 + 2n * BigInt(data.byteLength);
  const isWide = data.byteLength > 32;

  /** @param {bigint[]} words */
  function mixed(...[a, b, c, d, offset]) {
    const first = rotated(a + b, 43n) + rotated(c, 30n) + d;
    return [first, joined(first, a + rotated(b + offset, 18n) + c, factor)];
  }

  const [first, second, beforeLast, last] = wordsAt(data, [0, 8, -16, -8]);
  const head = first * (isWide ? K2 : K1);
  const [partial, outer] = mixed(head, second, last * factor, beforeLast * K2, K2);
  if (!isWide) return outer;
  const [a, b, c, d] = wordsAt(data, [16, 24, -32, -24]);
  return mixed(a * factor, b, (partial + c) * factor, (outer + d) * factor, head)[1];
}

/** @type {(words: bigint[], a: bigint, b: bigint) => bigint[]} */
function halfBlock(words, a, b) {
  const start = a + words[0];
  const total = start + words[1] + words[2];
  return [total + words[3], rotated(b + start + words[3], 21n) + rotated(total, 44n) + start];
}

/** @type {(state: bigint[], words: bigint[], factor: bigint, scale: bigint) => bigint[]} */
function absorbed([x, y, z, v0, v1, w0, w1], words, factor, scale) {
  x = (rotated(x + y + v0 + words[1], 37n) * factor) ^ (w1 * scale);
  y = rotated(y + v1 + words[6], 42n) * factor + v0 * scale + words[5];
  z = rotated(z + w0, 33n) * factor;
  const halves = [halfBlock(words, v1 * factor, x + w0), halfBlock(words.slice(4), z + w1, y + words[2])];
  return [z, y, x, ...halves.flat()].map(cut);
}

/** @param {DataView} data */
function ofLong(data) {
  /** @param {number} start */
  const block = (start) =>
    wordsAt(
      data,
      Array.from({ length: 8 }, (_, index) => start + 8 * index),
    );
  const seed = 81n * K1 + 113n;
  let state = [81n * K2 + block(0)[0], seed, folded(seed * K2 + 113n) * K2, 0n, 0n, 0n, 0n];
  for (let start = 0; start < data.byteLength - 64; start += 64)
    state = absorbed(state, block(start), K1, 1n);
  let [x, y, z, v0, v1, w0, w1] = state;
  const factor = K1 + 2n * (z & 0xffn);
  w0 += BigInt((data.byteLength - 1) % 64);
  [x, y, z, v0, v1, w0, w1] = absorbed([x, y, z, v0 + w0, v1, v0 + 2n * w0, w1], block(-64), factor, 9n);
  return joined(joined(v0, w0, factor) + folded(y) * K0 + z, joined(v1, w1, factor) + x, factor);
}
