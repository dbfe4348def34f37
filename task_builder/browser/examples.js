/** Checks an app's examples against a manifest, and flattens them into the arrays that a program takes. */

import { DeviceError } from "./errors.js";

/** @import { Feature, Manifest } from "./manifest.js" */

/**
 * @typedef {Record<string, ArrayLike<unknown>>} Examples For each feature, the label included: an array with
 *   a row for each example, or one typed array that holds the rows one after another.
 */

/**
 * @typedef {object} Column
 * @property {Feature} feature
 * @property {Float32Array | Int32Array} values
 * @property {number} rowSize
 */

/**
 * @param {Manifest} manifest
 * @param {Examples} examples
 * @returns {{columns: Column[], count: number}}
 */
export function readExamples(manifest, examples) {
  const columns = manifest.features.map((feature) => readColumn(feature, examples ?? {}));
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
 * @returns {Column}
 */
function readColumn(feature, examples) {
  const title = `the feature '${feature.name}'`;
  if (!Object.hasOwn(examples, feature.name)) {
    const names = Object.keys(examples).map((name) => `'${name}'`);
    throw new DeviceError(`the examples lack ${title}; they have ${names.join(", ") || "nothing"}`);
  }
  const given = examples[feature.name];
  const { shape, numbers } = flattened(title, given);
  const rowSize = sizeOf(feature.shape);
  if (ArrayBuffer.isView(given) ? numbers.length % rowSize : !hasRowsOf(shape, feature.shape)) {
    throw new DeviceError(
      `${title} has shape [${shape}], but each example must have shape [${feature.shape}]`,
    );
  }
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
  /** @type {number[]} */
  const shape = [];
  for (let first = nested; isList(first); first = first[0]) shape.push(first.length);
  const numbers = new Float64Array(sizeOf(shape));
  let filled = 0;

  /**
   * @param {unknown} value
   * @param {number} depth
   */
  function visit(value, depth) {
    if (isList(value) ? value.length !== shape[depth] : depth < shape.length) {
      throw new DeviceError(`${title} has rows of different lengths`);
    } else if (isList(value)) {
      for (let index = 0; index < value.length; index++) visit(value[index], depth + 1);
    } else if (typeof value === "number" || typeof value === "boolean" || typeof value === "bigint") {
      numbers[filled++] = Number(value);
    } else {
      throw new DeviceError(`${title} holds ${value === null ? "null" : typeof value} values, not numbers`);
    }
  }

  visit(nested, 0);
  return { shape, numbers };
}

/**
 * @param {unknown} value
 * @returns {value is ArrayLike<unknown>}
 */
function isList(value) {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

/** @param {number[]} shape */
function sizeOf(shape) {
  return shape.reduce((size, length) => size * length, 1);
}
