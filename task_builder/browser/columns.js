/** Turns raw values into a model's input, as runtime/raw_columns.py does. docs/columns.md gives the steps. */

import { DeviceError, shown } from "./errors.js";

/**
 * @typedef {object} RawColumn
 * @property {string} name
 * @property {"number" | "category" | "word_ids" | "letters"} kind
 * @property {number} minimum
 * @property {number} maximum
 * @property {number} center
 * @property {number} scale
 * @property {number} fill
 * @property {string[]} tokens The categories, or the vocabulary.
 * @property {number} length The places for categories, or the words of a row.
 * @property {string} alphabet
 * @property {boolean} starts
 * @property {number} longest
 * @property {boolean} splits
 */

const [UNKNOWN, START, FIRST_WORD] = [1, 2, 3];
const MISSING = new Set(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\\n"]);
const PUNCTUATION = /[!-/:-@[-`{-~¡¿«»、。\u2010-\u2027]/g;

/** @type {WeakMap<RawColumn, Map<string, number>>} Stored examples are prepared one at a time. */
const placesByColumn = new WeakMap();

/**
 * The model's input, with the rows one after another.
 * @param {{columns?: RawColumn[], dtype: string}} input The JSON file that `export` writes beside a model.
 * @param {Record<string, ArrayLike<unknown>>} rows Each column's values, under its name.
 * @throws {DeviceError} A column is absent, or a value is of the wrong kind.
 */
export function prepare({ columns = [], dtype }, rows) {
  const parts = columns.map((column) => valuesOf(column, rows));
  if (new Set(parts.map((part) => part.length)).size > 1) {
    const found = columns.map(({ name }, index) => `'${name}' has ${parts[index].length}`);
    throw new DeviceError(`every column needs one value for each example, but ${found.join(", ")}`);
  }
  const values = parts[0].flatMap((_, row) => parts.flatMap((part) => part[row]));
  return dtype.startsWith("int") ? new Int32Array(values) : new Float32Array(values);
}

/**
 * @param {RawColumn} column
 * @param {Record<string, ArrayLike<unknown>>} rows
 */
function valuesOf(column, rows) {
  const { name, kind } = column;
  if (!Object.hasOwn(rows, name)) {
    const names = Object.keys(rows).map((each) => `'${each}'`);
    throw new DeviceError(`there is no column '${name}', only ${names.join(", ") || "none"}`);
  }
  if (!Array.isArray(rows[name]) && !ArrayBuffer.isView(rows[name])) {
    throw new DeviceError(`the column '${name}' must be a list, with a value for each row`);
  }
  const places = placesByColumn.get(column) ?? new Map(column.tokens.map((token, place) => [token, place]));
  placesByColumn.set(column, places);
  return Array.from(rows[name], (value, number) => {
    const read = kind === "number" ? asNumber(value) : canonical(value);
    if (read === null) {
      const wanted = kind === "number" ? "finite numbers" : "text, or plain numbers";
      throw new DeviceError(
        `example ${number} has ${shown(value)} in the column '${name}', which takes ${wanted}`,
      );
    }
    return typeof read === "number" ? ofNumber(column, read) : ofText(column, places, read);
  });
}

/** @type {(column: RawColumn, value: number) => number[]} */
function ofNumber({ minimum, maximum, center, scale, fill }, value) {
  const clamped = Math.min(Math.max(Number.isNaN(value) ? fill : value, minimum), maximum);
  return [(clamped - center) / scale, Number(Number.isNaN(value))];
}

/** @type {(column: RawColumn, places: Map<string, number>, text: string) => number[]} */
function ofText(column, places, text) {
  const { kind, length, longest } = column;
  if (kind === "category") {
    const place = places.get(text) ?? length + Number(MISSING.has(text));
    return Array.from({ length: length + 2 }, (_, index) => Number(index === place));
  }
  if (kind === "word_ids") {
    const ids = wordsOf(column, text).map((word) => FIRST_WORD + (places.get(word) ?? UNKNOWN - FIRST_WORD));
    return padded(column.starts ? [START, ...ids].slice(0, ids.length) : ids, length);
  }
  const alphabet = [...column.alphabet];
  const spellings = [...new Set(wordsOf(column, text))]
    .filter((word) => !places.has(word))
    .map((word) => [...word].map((letter) => alphabet.indexOf(letter) + 1))
    .filter((letters) => letters.length <= longest && !letters.includes(0));
  return padded(
    spellings.flatMap((letters) => padded(letters, longest)),
    length * longest,
  );
}

/** @type {(column: RawColumn, text: string) => string[]} */
function wordsOf({ splits, alphabet }, text) {
  if (!splits) return MISSING.has(text) ? [] : [text];
  const spaced = text.replace(PUNCTUATION, (mark) => (alphabet.includes(mark) ? mark : " "));
  return spaced.split(" ").filter(Boolean);
}

/** @type {(values: number[], length: number) => number[]} */
function padded(values, length) {
  return Array.from({ length }, (_, index) => values[index] ?? 0);
}

/** @param {unknown} value */
function asNumber(value) {
  if (isNull(value)) return NaN;
  const isNumeric = ["number", "boolean", "bigint"].includes(typeof value);
  return isNumeric && Math.abs(Number(value)) < 1e308 ? Number(value) : null;
}

/** @param {unknown} value */
function canonical(value) {
  if (isNull(value)) return "";
  const size = typeof value === "number" ? Math.abs(value) : 1;
  const isPlain = size === 0 || (size >= 1e-4 && size < 2 ** 53);
  if (!isPlain || !["string", "number", "boolean", "bigint"].includes(typeof value)) return null;
  const text = String(value).normalize("NFKC").toLowerCase();
  return text
    .replace(/[\t-\r ]+/g, " ")
    .replace(/^ | $/g, "")
    .replace(/^(-?[0-9]+)\.0*$/, "$1");
}

/** @param {unknown} value */
function isNull(value) {
  return value === null || value === undefined || Number.isNaN(value);
}
