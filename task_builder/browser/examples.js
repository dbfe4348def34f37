/** Checks an app's examples against a manifest, and flattens them into the arrays that a program takes. */

import { prepare } from "./columns.js";
import { DeviceError, shown } from "./errors.js";
import { applyVocabulary, UnknownToken } from "./vocabulary.js";

/** @import { Feature, Manifest } from "./manifest.js" */
/** @import { Vocabulary } from "./vocabulary.js" */

const TEXT = "text in UTF-8";
const WHOLE = "whole numbers that fit in int64, as BigInts from 2 ** 53 on";
const LONE_SURROGATE = /\p{Surrogate}/u;

/**
 * @typedef {Record<string, ArrayLike<unknown>>} Examples For each feature, the label included: an array with
 *   a row for each example, or one typed array that holds the rows one after another.
 */

/** @typedef {Record<string, unknown>} Example One example's raw value for each feature or column. */

/** @typedef {Pick<Manifest, "features"> & {class_names?: string[]}} Inputs */

/**
 * @typedef {object} Column
 * @property {Feature} feature
 * @property {Float32Array | Int32Array} values
 * @property {number} rowSize
 */

/**
 * @param {Inputs} manifest
 * @param {Examples} examples
 * @returns {{columns: Column[], count: number}}
 */
export function readExamples(manifest, examples) {
  const columns = manifest.features.map((feature) =>
    readColumn(feature, examples ?? {}, manifest.class_names),
  );
  const lengths = columns.map(({ values, rowSize }) => values.length / rowSize);
  if (new Set(lengths).size > 1) {
    const found = columns.map(({ feature }, index) => `'${feature.name}' has ${lengths[index]}`);
    throw new DeviceError(`every feature needs one row for each example, but ${found.join(", ")}`);
  }
  return { columns, count: lengths[0] };
}

/**
 * @param {Manifest} manifest
 * @param {ArrayLike<number>} broadcast
 */
export function readBroadcast(manifest, broadcast) {
  const { shape, numbers } = flattened("the broadcast", broadcast);
  if (shape.length !== 1 || shape[0] !== manifest.broadcast.size) {
    throw new DeviceError(
      `the broadcast has shape [${shape}], but this program takes [${manifest.broadcast.size}]`,
    );
  }
  return new Float32Array(numbers);
}

/**
 * @param {Feature} feature
 * @param {Examples} examples
 * @param {string[]} classNames
 * @returns {Column}
 */
function readColumn(feature, examples, classNames = []) {
  const rowSize = sizeOf(feature.shape);
  if (feature.columns) return { feature, rowSize, values: prepare(feature, examples) };
  const title = `the feature '${feature.name}'`;
  if (!Object.hasOwn(examples, feature.name)) {
    const names = Object.keys(examples).map((name) => `'${name}'`);
    throw new DeviceError(`the examples lack ${title}; they have ${names.join(", ") || "nothing"}`);
  }
  let given = examples[feature.name];
  if (feature.is_label && classNames.length && Array.isArray(given)) {
    given = given.map((label, number) => numbered(label, number, classNames, rowSize));
  }
  if (feature.vocabulary) {
    return { feature, rowSize, values: lookedUp(title, feature, feature.vocabulary, given) };
  }
  const { numbers } = flattened(title, given);
  requireRows(title, given, feature.shape);
  const { minimum, maximum, ignored } = feature;
  const whole = feature.dtype === "int32";
  const place = numbers.findIndex(
    (value) =>
      value !== ignored && !(value >= minimum && value <= maximum && (!whole || Number.isInteger(value))),
  );
  if (place >= 0) {
    const [least, most] = [minimum, maximum].map((limit) => Number(limit.toPrecision(10)));
    throw new DeviceError(
      `example ${Math.floor(place / rowSize)} has ${numbers[place]} in ${title}, ` +
        `which takes ${whole ? "whole " : ""}numbers from ${least} to ${most}`,
    );
  }
  return { feature, rowSize, values: whole ? new Int32Array(numbers) : new Float32Array(numbers) };
}

/**
 * A label that is a class's name becomes its number, or a one-hot row if the loss takes those.
 * @param {unknown} label
 * @param {number} number Of the example.
 * @param {string[]} classNames
 * @param {number} rowSize
 */
function numbered(label, number, classNames, rowSize) {
  if (typeof label !== "string") return label;
  const index = classNames.indexOf(label);
  if (index < 0) {
    throw new DeviceError(
      `example ${number} has the label ${shown(label)}, which names none of the task's classes`,
    );
  }
  return rowSize === 1 ? index : classNames.map((_, each) => Number(each === index));
}

/**
 * @param {string} title
 * @param {Feature} feature
 * @param {Vocabulary} vocabulary
 * @param {unknown} given
 */
function lookedUp(title, feature, vocabulary, given) {
  /** @type {unknown[]} */
  const values = [];
  forEachValue(title, given, (value) => values.push(value));
  requireRows(title, given, vocabulary.shape);
  const [width, rowSize] = [vocabulary.shape, feature.shape].map(sizeOf);
  const count = values.length / width;
  const column = zerosFor(feature, count * rowSize);
  for (let number = 0; number < count; number++) {
    /** @type {(value: unknown, why: string) => DeviceError} */
    const refusal = (value, why) =>
      new DeviceError(`example ${number} has ${shown(value)} in ${title}, ${why}`);
    const texts = values.slice(number * width, (number + 1) * width).map((value) => {
      const text = asText(value, vocabulary.takes);
      if (text === null) throw refusal(value, `which takes ${vocabulary.takes === "string" ? TEXT : WHOLE}`);
      return text;
    });
    try {
      applyVocabulary(vocabulary, texts, column.subarray(number * rowSize, (number + 1) * rowSize));
    } catch (failure) {
      if (!(failure instanceof UnknownToken)) throw failure;
      throw refusal(failure.message, "whose vocabulary lacks it and has no bucket for unknown tokens");
    }
  }
  return column;
}

/**
 * Null if a vocabulary cannot take the value. A float32 input is rounded and then cut, as in Keras.
 * @param {unknown} value
 * @param {Vocabulary["takes"]} takes
 */
function asText(value, takes) {
  if (takes === "string") return typeof value === "string" && !LONE_SURROGATE.test(value) ? value : null;
  if (!isNumber(value)) return null;
  if (takes === "float32") value = Math.trunc(Math.fround(Number(value)));
  const isExact = takes === "float32" ? Number.isFinite : Number.isSafeInteger;
  if (typeof value === "number" && !isExact(value)) return null;
  const whole = BigInt(/** @type {number | boolean | bigint} */ (value));
  return BigInt.asIntN(64, whole) === whole ? String(whole) : null;
}

/**
 * @param {string} title
 * @param {unknown} given
 * @param {number[]} rowShape
 */
function requireRows(title, given, rowShape) {
  const shape = shapeOf(given);
  if (ArrayBuffer.isView(given) ? shape[0] % sizeOf(rowShape) : !hasRowsOf(shape, rowShape)) {
    throw new DeviceError(`${title} has shape [${shape}], but each example must have shape [${rowShape}]`);
  }
}

/**
 * Axes of size 1 may come and go. Any other reshaping could scramble an image.
 * @param {number[]} shape
 * @param {number[]} rowShape
 */
function hasRowsOf([count, ...rest], rowShape) {
  const [given, wanted] = [rest, rowShape].map((sizes) => sizes.filter((size) => size !== 1).join());
  return count === 0 || (count > 0 && given === wanted);
}

/**
 * @param {string} title
 * @param {unknown} nested
 */
function flattened(title, nested) {
  const shape = shapeOf(nested);
  const numbers = new Float64Array(sizeOf(shape));
  let filled = 0;
  forEachValue(title, nested, (value) => {
    if (!isNumber(value)) {
      throw new DeviceError(`${title} holds ${value === null ? "null" : typeof value} values, not numbers`);
    }
    numbers[filled++] = Number(value);
  });
  return { shape, numbers };
}

/** @param {unknown} nested */
function shapeOf(nested) {
  const shape = [];
  for (let first = nested; isList(first); first = first[0]) shape.push(first.length);
  return shape;
}

/**
 * @param {string} title
 * @param {unknown} nested
 * @param {(value: unknown) => void} take
 */
function forEachValue(title, nested, take) {
  const shape = shapeOf(nested);

  /**
   * @param {unknown} value
   * @param {number} depth
   */
  function visit(value, depth) {
    if (isList(value) ? value.length !== shape[depth] : depth < shape.length) {
      throw new DeviceError(`${title} has rows of different lengths`);
    } else if (isList(value)) {
      for (let index = 0; index < value.length; index++) visit(value[index], depth + 1);
    } else {
      take(value);
    }
  }

  visit(nested, 0);
}

/** @param {unknown} value */
function isNumber(value) {
  return typeof value === "number" || typeof value === "boolean" || typeof value === "bigint";
}

/**
 * @param {unknown} value
 * @returns {value is ArrayLike<unknown>}
 */
export function isList(value) {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/**
 * @param {Feature} feature
 * @param {number} length
 */
export function zerosFor({ dtype }, length) {
  return dtype === "int32" ? new Int32Array(length) : new Float32Array(length);
}

/** @param {number[]} shape */
export function sizeOf(shape) {
  return shape.reduce((size, length) => size * length, 1);
}
