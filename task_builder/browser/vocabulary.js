/** Does the work of a Keras lookup layer, for which a device program has no ops. runtime/device/README.md gives the steps. */

import { fingerprint } from "./fingerprint.js";

/**
 * @typedef {object} Vocabulary
 * @property {"string" | "int64" | "float32"} takes
 * @property {number[]} shape Of one example, as the app holds it.
 * @property {boolean} lower
 * @property {boolean} strip_punctuation
 * @property {"whitespace" | "character" | null} split
 * @property {number[]} ngrams Their widths. Empty for the tokens as they are.
 * @property {string | null} mask_token
 * @property {number} oov_buckets
 * @property {"int" | "multi_hot" | "count" | "tf_idf"} output
 * @property {number[]} idf_weights
 * @property {string[]} tokens Whole numbers are in decimal, as JSON may round.
 */

// TensorFlow knows letters, punctuation and spaces only in ASCII.
const CAPITALS = /[A-Z]+/g;
const PUNCTUATION = /[!-/:-@[-`{-~]/g;
const WORD = /[^\t-\r ]+/g;
const NONCHARACTER = /\p{Noncharacter_Code_Point}/gu;

/** Its message is a token that the vocabulary lacks, and has no bucket for. */
export class UnknownToken extends Error {}

/** @type {WeakMap<Vocabulary, Map<string, number>>} */
const placesByVocabulary = new WeakMap();

/**
 * Fills `row`, which holds zeros, with what the program takes for one example's values.
 * @param {Vocabulary} vocabulary
 * @param {string[]} values
 * @param {Float32Array | Int32Array} row
 */
export function applyVocabulary(vocabulary, values, row) {
  const { ngrams, output, mask_token: mask, idf_weights: weights } = vocabulary;
  const pieces = values.flatMap((value) => split(vocabulary, standardized(vocabulary, value)));
  const tokens = ngrams.length ? ngrams.flatMap((width) => runsOf(pieces, width)) : pieces;
  for (const [place, token] of (output === "int" ? tokens.slice(0, row.length) : tokens).entries()) {
    if (token === mask) continue;
    const id = idOf(vocabulary, token);
    if (output === "int") row[place] = id;
    else row[id] = output === "multi_hot" ? 1 : row[id] + 1;
  }
  weights.forEach((weight, id) => (row[id] *= weight));
}

/** @type {(vocabulary: Vocabulary, text: string) => string} */
function standardized({ lower, strip_punctuation: strip }, text) {
  if (lower) text = text.replace(CAPITALS, (letters) => letters.toLowerCase());
  return strip ? text.replace(PUNCTUATION, "") : text;
}

/** @type {(vocabulary: Vocabulary, text: string) => string[]} */
function split(vocabulary, text) {
  if (vocabulary.split === "character") return [...text.replace(NONCHARACTER, "\ufffd")];
  return vocabulary.split === "whitespace" ? (text.match(WORD) ?? []) : [text];
}

/** @type {(pieces: string[], width: number) => string[]} */
function runsOf(pieces, width) {
  return pieces.slice(width - 1).map((_, start) => pieces.slice(start, start + width).join(" "));
}

/** @type {(vocabulary: Vocabulary, token: string) => number} */
function idOf(vocabulary, token) {
  const { takes, output, mask_token: mask, oov_buckets: buckets, tokens } = vocabulary;
  if (!placesByVocabulary.has(vocabulary)) {
    placesByVocabulary.set(vocabulary, new Map(tokens.map((each, place) => [each, place])));
  }
  const first = output === "int" && mask !== null ? 1 : 0;
  const place = placesByVocabulary.get(vocabulary)?.get(token);
  if (place !== undefined) return first + buckets + place;
  if (!buckets) throw new UnknownToken(token);
  if (buckets === 1) return first;
  const code = takes === "string" ? fingerprint(new TextEncoder().encode(token)) : BigInt(token);
  return first + ((Number(code % BigInt(buckets)) + buckets) % buckets);
}
