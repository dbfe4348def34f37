/** Reads examples one at a time, so that one which does not fit costs only itself. */

import { DeviceError } from "./errors.js";
import { isList, readExamples, sizeOf, zerosFor } from "./examples.js";

/** @import { Column, Example, Examples, Inputs } from "./examples.js" */

/** @typedef {{columns: Column[], count: number, faults: string[]}} Usable With why each of the others is not. */

/**
 * @param {Inputs} manifest
 * @param {Example} example A typed array in it is flat.
 */
export function readRow(manifest, example) {
  const entries = Object.entries(example).map(([name, value]) => [
    name,
    ArrayBuffer.isView(value) && isList(value) ? value : [value],
  ]);
  const { columns, count } = readExamples(manifest, Object.fromEntries(entries));
  if (count !== 1) throw new DeviceError(`example 0 holds the values of ${count} examples`);
  return columns;
}

/**
 * @param {Inputs} manifest
 * @param {Example[]} examples
 * @returns {Usable}
 */
export function usableRows(manifest, examples) {
  const rows = [];
  const faults = [];
  for (const [number, example] of examples.entries()) {
    try {
      rows.push(readRow(manifest, example));
    } catch (failure) {
      if (!(failure instanceof DeviceError)) throw failure;
      faults.push(failure.message.replace("example 0 ", `example ${number} `));
    }
  }
  const count = rows.length;
  const columns = (rows[0] ?? []).map(({ feature, rowSize }) => ({
    feature,
    rowSize,
    values: zerosFor(feature, count * rowSize),
  }));
  for (const [number, row] of rows.entries()) {
    columns.forEach(({ values, rowSize }, place) => values.set(row[place].values, number * rowSize));
  }
  return { columns, count, faults };
}

/**
 * @param {Inputs} manifest
 * @param {Examples} examples
 * @returns {Usable}
 * @throws {DeviceError} They cannot be cut into rows.
 */
export function usableColumns(manifest, examples) {
  try {
    return { ...readExamples(manifest, examples), faults: [] };
  } catch (failure) {
    const held = manifest.features.flatMap(({ name, shape, vocabulary, columns }) =>
      columns
        ? columns.map((column) => ({ name: column.name, rows: rowsOf(examples?.[column.name], 1) }))
        : [{ name, rows: rowsOf(examples?.[name], sizeOf(vocabulary?.shape ?? shape)) }],
    );
    if (held.some(({ rows }) => !rows.length || rows.length !== held[0].rows.length)) throw failure;
    const row = (/** @type {number} */ number) =>
      Object.fromEntries(held.map(({ name, rows }) => [name, rows[number]]));
    return usableRows(manifest, [...held[0].rows.keys()].map(row));
  }
}

/**
 * @param {{columns: Column[], count: number}} examples
 * @returns {{columns: Column[], count: number}}
 */
export function shuffled({ columns, count }) {
  const order = Array.from({ length: count }, (_, number) => number);
  for (let last = count - 1; last > 0; last--) {
    const other = Math.floor(Math.random() * (last + 1));
    [order[last], order[other]] = [order[other], order[last]];
  }
  const reordered = columns.map(({ feature, values, rowSize }) => {
    const moved = values.slice();
    order.forEach((from, to) =>
      moved.set(values.subarray(from * rowSize, (from + 1) * rowSize), to * rowSize),
    );
    return { feature, values: moved, rowSize };
  });
  return { columns: reordered, count };
}

/**
 * @param {unknown} given
 * @param {number} width Of a row, in a typed array.
 * @returns {unknown[]}
 */
function rowsOf(given, width) {
  if (Array.isArray(given)) return given;
  if (!isList(given) || given.length % width) return [];
  const flat = /** @type {Float32Array} */ (given);
  return Array.from({ length: flat.length / width }, (_, n) => flat.subarray(n * width, (n + 1) * width));
}
